"""Light mode for Keras on TensorFlow."""

from tests.integration.keras_light import *  # noqa: F403
