"""Keras on TensorFlow, with two simulated GPUs and TensorFlow's default pool of memory on each.

Both are fixed at start-up, so these tests cannot share the process of `keras_tensorflow`.
"""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["SIMGPU_COUNT"] = "2"

import tensorflow as tf

from tools.simgpu import nvml, tf_device

tf_device.install(pool=True, follow_each=True)
for gpu in tf.config.list_physical_devices("GPU"):
    cap = tf.config.LogicalDeviceConfiguration(memory_limit=0.9 * (nvml.TOTAL_BYTES >> 20))
    tf.config.set_logical_device_configuration(gpu, [cap])
with tf.device("GPU:1"):  # on CUDA, TensorFlow takes its pool on every GPU that it sees
    tf.add(tf.fill([8], 1.0), 1)
