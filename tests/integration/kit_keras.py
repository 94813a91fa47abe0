"""A small Keras fit, on the backend of the bed."""

import time

import keras
import numpy as np

from tests.integration.kit import whole
from utilcallbacks.keras import GPUMonitor

BACKEND = keras.backend.backend()
BATCH = 8
_MATMULS_IN_A_STEP = 5


class Busy(keras.layers.Layer):
    """On torch, each call queues a kernel."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def call(self, x):
        from tools.device import gpu

        gpu.launch(self.seconds)
        return x

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return {"seconds": self.seconds}


def model(gpu_s=0, between=(), **options):
    """A compiled model whose training step takes `gpu_s` on the GPU. JAX has none."""
    layers = [keras.layers.Dense(16, name="body"), *between, keras.layers.Dense(4, name="head")]
    if BACKEND == "torch":
        layers.append(Busy(gpu_s))
    if BACKEND == "tensorflow":
        from tools.simgpu import tf_device

        tf_device.set_matmul_seconds(gpu_s / _MATMULS_IN_A_STEP)
        options.setdefault("jit_compile", False)
    net = keras.Sequential([keras.Input((16,)), *layers])
    net.compile(keras.optimizers.SGD(momentum=0.9), "mse", **options)
    return net


def arrays(steps):
    """Inputs and targets for this many steps."""
    generator = np.random.default_rng(0)
    return tuple(generator.random((steps * BATCH, width), "float32") for width in (16, 4))


class Batches(keras.utils.PyDataset):
    """`count` batches. Making one calls `work(seconds)`, or sleeps for that long."""

    def __init__(self, count, seconds=0.0, work=None, **options):
        super().__init__(**options)
        self.count = count
        self.seconds = seconds
        self.work = work
        self.batch = arrays(1)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        (self.work or time.sleep)(self.seconds)  # looked up now, as virtual time replaces it
        return self.batch


def fit(net=None, train=4, monitor=None, callbacks=(), **options):
    """Train and return the report. `train` is a dataset, or a number of steps over arrays."""
    monitor = monitor or GPUMonitor()
    data = (*arrays(train), BATCH) if isinstance(train, int) else (train,)
    options.setdefault("verbose", 0)
    (net or model()).fit(*data, callbacks=[*callbacks, monitor], **options)
    return whole(monitor.report)
