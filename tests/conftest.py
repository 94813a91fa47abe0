"""Picks the bed. A simulated device and a Keras backend last as long as the process, so each
folder of tests/integration/ runs in a process of its own: `pytest tests/integration/lightning`.
"""

import os
import threading
import time
from pathlib import Path

import pytest

from tests.simcuda_skips import skip_what_it_cannot_model
from tests.versions import skip_those_that_need_more
from tools import simcuda

SCENARIOS = Path(__file__).parent / "integration"
BEDS = sorted(path.name for path in SCENARIOS.iterdir() if (path / "conftest.py").exists())
TORCH_BEDS = ("lightning", "keras_torch", "cuda")
BED = pytest.StashKey[str | None]()

pytest.register_assert_rewrite("tests.integration")


def pytest_configure(config):
    physical = config.option.markexpr.split()[:1] == ["gpu"]
    if physical:
        os.environ["TEST_DEVICE"] = "cuda"
    named = {_bed_of(Path(argument.partition("::")[0]).resolve()) for argument in config.args}
    if len(named) > 1:
        raise pytest.UsageError(f"Run one of {', '.join(BEDS)} at a time, without other tests.")
    config.stash[BED] = named.pop() or ("lightning" if physical else None)


def pytest_report_header(config):
    if config.stash[BED] is None:
        return f"not collected, as each needs its own process: scenarios/{{{','.join(BEDS)}}}"
    return f"bed: {config.stash[BED]}"


def pytest_ignore_collect(collection_path, config):
    bed = _bed_of(collection_path)
    if bed != config.stash[BED] and (bed or collection_path.is_file()):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A torch scenario also runs on a physical card, unless it scripts NVML or says otherwise."""
    skip_those_that_need_more(items)
    if simcuda.ACTIVE:
        skip_what_it_cannot_model(items)
    if config.stash[BED] not in TORCH_BEDS:
        return
    from tools.device import MISSING, PHYSICAL

    for item in items:
        if item.get_closest_marker("gpu") and not PHYSICAL:
            item.add_marker(pytest.mark.skip(reason="needs CUDA: pytest -m gpu, or tox -e cuda"))
        if "nvml" not in item.fixturenames and not item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.gpu)
        if MISSING:
            item.add_marker(pytest.mark.skip(reason="there is no CUDA card"))


@pytest.fixture
def nvml():
    """The simulated NVML, at its defaults before and after the test."""
    from tools.simgpu import nvml

    nvml.reset()
    yield nvml
    nvml.reset()


@pytest.fixture
def first_reading(monkeypatch):
    """A fit starts after the card's first reading. On a busy machine a short one could beat it."""
    monkeypatch.setattr("utilcallbacks.monitor.scheduler._FIRST_ANSWER_S", 5.0)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    deadline = time.monotonic() + 5
    while (ours := _our_threads()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not ours


def _our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("utilcallbacks")]


def _bed_of(path):
    inside = path.relative_to(SCENARIOS).parts if path.is_relative_to(SCENARIOS) else ()
    return inside[0] if inside and inside[0] in BEDS else None
