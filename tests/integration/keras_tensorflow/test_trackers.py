from tests.integration.keras_trackers import *  # noqa: F403
