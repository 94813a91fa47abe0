from tests.scenarios.keras_fits import *  # noqa: F403
