"""Runs the tests that can share this process, and skips the rest with the command that runs them.

The first path on the command line decides which process this is. `beds.py` says what can share.
"""

import gc
import importlib
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.integration")

from tests.beds import ROOT, TESTS, bed_of, process_of, uses_the_torch_device  # noqa: E402
from tests.integration.kit import wait_until  # noqa: E402
from tests.virtual.fixtures import virtual_clock, virtual_time  # noqa: E402, F401
from utilcallbacks.hardware import vendors  # noqa: E402

PROCESS = pytest.StashKey[Path | None]()
RUN_WITH = "run it with: "

os.environ.setdefault("USE_TF", "0")  # or transformers 4 has no Trainer beside Keras 3


class SkippedFile(pytest.File):
    """A test file that is not imported, as it needs another process."""

    def collect(self):
        item = SkippedTests.from_parent(self, name="all")
        item.add_marker(_skip(f"pytest {_command_path(self.path)}"))
        yield item


class SkippedTests(pytest.Item):
    """Stands for all the tests of a `SkippedFile` in pytest's report."""

    def runtest(self):
        raise AssertionError("its mark skips it")

    def reportinfo(self):
        return self.path, 0, self.name


def pytest_configure(config):
    if config.option.markexpr.split()[:1] == ["gpu"]:
        os.environ["TEST_DEVICE"] = "cuda"
    first = _path(config.args[0])
    # A folder of beds alone, such as tests/timing, runs the first of them.
    files = [first] if first.is_file() else sorted(first.rglob("test_*.py"))
    processes = [process_of(file) for file in files]
    process = processes[0] if processes and all(processes) else None
    config.stash[PROCESS] = process
    # A test of a file that is not imported cannot be found by its name.
    config.args[:] = [
        argument if process_of(_path(argument)) == process else argument.partition("::")[0]
        for argument in config.args
    ]


def pytest_pycollect_makemodule(module_path, parent):
    process = parent.config.stash[PROCESS]
    if process_of(module_path) != process:
        return SkippedFile.from_parent(parent, path=module_path)
    if bed := bed_of(module_path):
        importlib.import_module(".".join((*bed.relative_to(ROOT).parts, "bed")))
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(_skip(f"pytest {_command_path(item.path)} -m slow"))
        if uses_the_torch_device(item.path) and not isinstance(item, SkippedTests):
            _mark_for_the_device(item)


def pytest_runtest_setup(item):
    """Outside the beds, NVML is scripted: it must not follow the torch device of this process.

    On a physical GPU the simulated NVML stays unloaded, or it could take the driver's place.
    """
    if "tools.device" in sys.modules and not sys.modules["tools.device"].PHYSICAL:
        from tools.simgpu import nvml

        nvml.set_following(bed_of(item.path) is not None)


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())]
    commands = Counter(reason.partition(RUN_WITH)[2] for reason in reasons if RUN_WITH in reason)
    if commands:
        terminalreporter.section("skipped here; these commands run them")
    for command, count in sorted(commands.items()):
        terminalreporter.line(f"{command}  # {count} skipped")


@pytest.fixture
def nvml():
    """The simulated NVML, at its defaults before and after the test."""
    from tools.simgpu import nvml

    nvml.reset()
    yield nvml
    nvml.reset()


@pytest.fixture
def slow_mig_driver(nvml, monkeypatch):
    """A driver that takes 2 s to start, and then turns out to give no utilization."""
    open_backend = vendors.open_backend
    monkeypatch.setattr(vendors, "open_backend", lambda: time.sleep(2) or open_backend())
    nvml.put("mig", 1)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keep what earlier modules imported out of later collections, which would each walk it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    """Fail a test that leaves one of the monitor's threads running."""
    yield
    wait_until(lambda: not any(t.name.startswith("utilcallbacks") for t in threading.enumerate()))


def _mark_for_the_device(item):
    """A torch test also runs on CUDA, unless it scripts NVML or time, or is marked `simulated`."""
    from tools.device import MISSING, PHYSICAL

    needs_cuda = item.get_closest_marker("gpu") or bed_of(item.path).name == "cuda"
    if needs_cuda and not PHYSICAL:
        item.add_marker(_skip("tox -e cuda, or on a GPU pytest -m gpu"))
    scripted = {"nvml", "virtual_time"} & set(item.fixturenames)
    if not scripted and not item.get_closest_marker("simulated"):
        item.add_marker(pytest.mark.gpu)
    if MISSING:
        item.add_marker(pytest.mark.skip(reason="there is no CUDA GPU"))


def _skip(command):
    return pytest.mark.skip(reason=RUN_WITH + command)


def _command_path(path):
    """The path to give pytest for a process that runs the file `path`."""
    return os.path.relpath(process_of(path) or TESTS)


def _path(argument):
    return Path(argument.partition("::")[0]).resolve()
