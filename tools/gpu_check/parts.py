"""What the check runs, and how one part is run within its time."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from . import outcomes

ROOT = Path(__file__).parents[2]
TIME_LIMIT_S = 570  # of all parts together


class Part(NamedTuple):
    """A command, as the arguments of `python -m`. It runs tests, or prints Markdown tables."""

    title: str
    command: list[str]
    limit_s: float


class Result(NamedTuple):
    """What came of a part."""

    title: str
    problem: str | None  # None if it passed
    seconds: float = 0
    tests: outcomes.Outcomes | None = None
    tables: str = ""


def scenarios(*paths: str) -> list[str]:
    """The command that runs the `gpu` tests in `paths`, and goes on after one that hangs."""
    options = ["-m", "gpu", "-q", "--disable-warnings", "--continue-on-collection-errors"]
    return ["pytest", *paths, *options, "--timeout=90", "-p", outcomes.__name__]


def _overhead(*arguments: str) -> list[str]:
    return ["benchmarks.overhead", "--device=cuda", *arguments]


# Their GPU time is a kernel of a known length, so they hold on any GPU. The models of
# `benchmarks.programs` are sized for the simulators, and would leave a physical GPU idle.
_PLANTED_FAULTS = (
    "lightning: no workers, severe",
    "lightning: host code, severe",
    "lightning: item.. exposes host code",
    "lightning: SVD on a copy",
    "lightning: checkpoint, severe",
    "lightning: hidden loader",
    "keras_torch: PyDataset, severe",
)
_BEDS = ("cuda", "lightning", "transformers", "keras_torch")

# One at a time, or each would see the others' load on the GPU. The last has all the time left.
PARTS = [
    Part("Overhead of a long fit", _overhead("idle", "--seconds=52", "--rounds=1"), 85),
    Part(
        "Overhead of short fits",
        _overhead("busy", "transformers", "--seconds=3", "--rounds=2"),
        85,
    ),
    Part(
        "Accuracy on planted faults",
        ["benchmarks.diagnosis", "--device=cuda", "-k", f"^({'|'.join(_PLANTED_FAULTS)})$"],
        100,
    ),
    Part("Scenarios in real time", scenarios("tests/timing/lightning"), 100),
    Part("Scenarios", scenarios(*(f"tests/integration/{bed}" for bed in _BEDS)), TIME_LIMIT_S),
]


def run(part: Part, time_left_s: float, folder: Path) -> Result:
    """Runs a part, and keeps what it prints in `folder`."""
    limit_s = min(part.limit_s, time_left_s)
    if limit_s <= 0:
        return Result(part.title, "did not run: no time was left")
    stem = folder / part.title.lower().replace(" ", "-")
    output, errors, tests = (stem.with_suffix(suffix) for suffix in (".out", ".err", ".jsonl"))
    tests.write_text("")
    started = time.monotonic()
    with output.open("w") as stdout, errors.open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-m", *part.command],
            cwd=ROOT,
            env=os.environ | {outcomes.FILE_VARIABLE: str(tests), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    problem = _wait(process, limit_s)
    seconds = time.monotonic() - started
    if part.command[0] == "pytest":
        found = outcomes.read(tests)
        if not problem and not found.passed:
            problem = "failed: every test was skipped"
        return Result(part.title, problem, seconds, tests=found)
    return Result(part.title, problem, seconds, tables=output.read_text(errors="replace").strip())


def _wait(process: subprocess.Popen, limit_s: float) -> str | None:
    """Returns what went wrong. None of the part's processes outlives the call."""
    try:
        status = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return f"stopped at its limit of {limit_s:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed, with exit status {status}" if status else None
