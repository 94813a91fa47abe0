"""The process of tests/integration/keras_torch, for fits in real time."""

import tests.integration.keras_torch.bed  # noqa: F401
