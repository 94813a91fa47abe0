"""torch with a GPU: Lightning, and hand-written loops."""

import logging

import pytest


@pytest.fixture(autouse=True)
def fresh_device():
    from tests.scenarios import device

    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    yield
    device.restore()
