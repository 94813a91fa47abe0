"""Whole monitored runs in virtual time, with no framework. `fake_torch.py` shows how."""

import pytest

from tests.virtual.fake_torch import fake_torch


@pytest.fixture
def torch():
    with fake_torch() as torch:
        yield torch
