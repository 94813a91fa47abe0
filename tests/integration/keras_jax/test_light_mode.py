"""Light mode for Keras on JAX."""

from tests.integration.keras_light import *  # noqa: F403
