import pytest
import tf_keras

from tests.integration.keras_harmless import *  # noqa: F403


@pytest.fixture(scope="module")
def keras():
    return tf_keras
