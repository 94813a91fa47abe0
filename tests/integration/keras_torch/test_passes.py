from tests.integration.keras_passes import *  # noqa: F403
