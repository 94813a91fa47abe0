from tests.integration.keras_fits import *  # noqa: F403
