"""Keras on TensorFlow, with the simulated GPU."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"
# Compiling takes most of a small XLA fit's time.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

from tools.simgpu import tf_device

tf_device.install()
