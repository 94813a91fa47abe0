"""Keras on TensorFlow, which takes nearly all of the simulated GPU's memory, as it does on CUDA."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

from tools.simgpu import tf_device

tf_device.install(pool=True)
