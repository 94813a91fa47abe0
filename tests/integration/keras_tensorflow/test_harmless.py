import pytest

from tests.integration.keras_harmless import *  # noqa: F403


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras
