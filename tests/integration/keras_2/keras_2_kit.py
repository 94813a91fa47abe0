"""A small `tf_keras` fit."""

import numpy as np
import tf_keras as keras

from tests.integration.kit import whole
from utilcallbacks.keras import GPUMonitor

BATCH = 32
WIDTH = 64


class Custom(keras.layers.Layer):
    def __init__(self, function):
        super().__init__(name="custom")
        self.function = function

    def call(self, h):
        return self.function(h)


def model(*layers, optimizer="adam", **options):
    """A compiled model with `layers` in its block. A function becomes the layer "block/custom"."""
    layers = [item if isinstance(item, keras.layers.Layer) else Custom(item) for item in layers]
    block = keras.Sequential([keras.layers.Dense(WIDTH), *layers], name="block")
    net = keras.Sequential([keras.Input((WIDTH,)), block, keras.layers.Dense(4)])
    net.compile(optimizer, "mse", **options)
    return net


def arrays(steps=4):
    random = np.random.default_rng(0)
    return tuple(random.random((steps * BATCH, width), "float32") for width in (WIDTH, 4))


def fit(net, data=None, monitor=None, callbacks=(), **options):
    """Train on arrays or a dataset, and return the report."""
    monitor = monitor or GPUMonitor()
    data = arrays() if data is None else data
    options.setdefault("verbose", 0)
    net.fit(
        *data if isinstance(data, tuple) else (data,), callbacks=[*callbacks, monitor], **options
    )
    return whole(monitor.report)


def placed(report):
    """The findings about placement."""
    return [f for f in report.findings if f.code in ("cpu-op", "cpu-tensor", "host-transfer")]
