"""Keras on JAX. It has no simulated device, so these train on the CPU."""

import os

os.environ["KERAS_BACKEND"] = "jax"

from tools.simgpu import nvml

nvml.install()
