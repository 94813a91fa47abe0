"""The process of tests/integration/keras_jax, for fits in real time."""

import tests.integration.keras_jax.bed  # noqa: F401
