"""Keras 2 (`tf_keras`) on TensorFlow, with the simulated GPU."""

from importlib.util import find_spec

if find_spec("tf_keras"):
    from tools.simgpu import tf_device

    tf_device.install()
