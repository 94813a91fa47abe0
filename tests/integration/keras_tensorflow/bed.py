"""Keras on TensorFlow, with the simulated GPU."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # it compiles sooner

from tools.simgpu import tf_device

tf_device.install()
