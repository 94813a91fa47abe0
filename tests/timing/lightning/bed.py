"""The process of tests/integration/lightning, for fits in real time."""

import tests.integration.lightning.bed  # noqa: F401
