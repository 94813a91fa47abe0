"""Light mode for Keras on torch."""

from tests.integration.keras_light import *  # noqa: F403
