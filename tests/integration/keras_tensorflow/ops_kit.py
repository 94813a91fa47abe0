"""A small Keras fit on TensorFlow, with the user's code planted where a test wants it.

Its four steps are too few for the monitor to judge their time, so load changes no finding.
"""

import keras
import numpy as np
import tensorflow as tf

from tests.integration.kit import name, whole
from utilcallbacks.keras import GPUMonitor

BATCH = 32
WIDTH = 64
CLASSES = 4
PLACEMENT = ("cpu-op", "cpu-tensor", "host-transfer")
NO_READINGS = "the card's readings, as its driver had not answered"


class Custom(keras.layers.Layer):
    """A layer that calls `function`."""

    def __init__(self, function, name="custom"):
        super().__init__(name=name)
        self.function = function

    def call(self, h):
        return self.function(h)

    def compute_output_shape(self, shape):
        return shape


def around(*layers, **options):
    """A compiled model with `layers` in its block. A function becomes the layer "block/custom"."""
    layers = [layer if isinstance(layer, keras.Layer) else Custom(layer) for layer in layers]
    block = keras.Sequential([keras.layers.Dense(WIDTH, name="inner"), *layers], name="block")
    head = keras.layers.Dense(CLASSES, name="head")
    return compiled(keras.Sequential([keras.Input((WIDTH,)), block, head]), **options)


def compiled(model, optimizer="sgd", loss="mse", **options):
    model.compile(optimizer=optimizer, loss=loss, **{"jit_compile": False} | options)
    return model


def arrays(steps=4, shape=(WIDTH,), batch=BATCH):
    random = np.random.default_rng(0)
    return tuple(random.random((steps * batch, *s), "float32") for s in (shape, (CLASSES,)))


def dataset(data=None, batch=BATCH):
    """Batches of the arrays `data`, by default four.

    Keras would build a parallel pipeline around arrays, which takes as long as the rest of the fit.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    samples = tf.data.Dataset.from_tensor_slices(arrays() if data is None else data)
    return samples.batch(batch, drop_remainder=True).with_options(options)


def train(model, data=None, *, validate=False, **options):
    """Call `model.fit` on a dataset, a generator or a tuple of arrays."""
    data = dataset() if data is None else data
    if validate:
        options["validation_data"] = dataset(arrays(1))
    if isinstance(data, tuple):
        model.fit(*data, batch_size=BATCH, verbose=0, **options)
    else:
        model.fit(data, shuffle=False, verbose=0, **options)


def fit(model, data=None, callbacks=(), monitor=None, **options):
    """`train` with a monitor, and return the report."""
    monitor = monitor or GPUMonitor()
    train(model, data, callbacks=[*callbacks, monitor], **options)
    return whole(monitor.report)


def placed(report):
    """The findings about placement."""
    return [finding for finding in report.findings if finding.code in PLACEMENT]


def only(report, wanted):
    """The finding about placement, having checked that it is the only one and a warning."""
    found = placed(report)
    assert [(name(f), f.severity) for f in found] == [(wanted, "warning")], found
    assert report.verdict.ran_on == "mixed"
    return found[0]


def ops_share(report):
    return report.epochs[-1].metrics["gpu/ops_on_gpu_pct"]


def unseen(report):
    """What the verdict says was not seen, less the readings, which a short fit may end without."""
    text = report.verdict.summary.partition("Not seen: ")[2]
    return text.replace(NO_READINGS, "").strip(" .;")


def assert_clean(report):
    """Check that the ops were seen, and that they ran on the GPU."""
    assert not placed(report), placed(report)
    assert report.verdict.ran_on == "gpu"
    assert not unseen(report)
    assert ops_share(report) > 90
