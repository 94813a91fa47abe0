"""Keras on torch, with a GPU."""

import importlib
import os
import sys

from tools import device

os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_TORCH_DEVICE"] = "cpu" if device.MISSING else device.DEVICE
importlib.import_module("keras")
if core := sys.modules.get("keras.src.backend.torch.core"):  # an older Keras may not read it
    core.DEFAULT_DEVICE = os.environ["KERAS_TORCH_DEVICE"]

# Keras would import TensorFlow to save a model or to set a seed, which takes seconds.
importlib.import_module("keras.src.utils.module_utils").tensorflow._available = False
