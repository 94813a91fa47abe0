"""Hand-written loops over a Keras model on torch."""

from tests.integration.keras_loops import *  # noqa: F403
