"""Keras on TensorFlow, with the simulated GPU."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

from tools.simgpu import tf_device

tf_device.install()
