"""Keras on JAX. It has no simulated GPU, so these train on the CPU."""

import importlib
import os

from tools.simgpu import nvml

os.environ["KERAS_BACKEND"] = "jax"
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_force_host_platform_device_count=4",  # JAX makes its devices only at start-up
        "--xla_backend_optimization_level=0",  # compiling takes most of a small fit's time
        "--xla_llvm_disable_expensive_passes=true",
    ]
)
nvml.install()

# Keras would import TensorFlow to save a model or to set a seed, which takes seconds.
importlib.import_module("keras.src.utils.module_utils").tensorflow._available = False
