"""A pytest plug-in that writes each outcome as it comes, and the reader of that file.

So a run that crashes or is stopped still tells what passed, and in which test it ended.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

FILE_VARIABLE = "GPU_CHECK_OUTCOMES"


class Outcomes(NamedTuple):
    """What came of the tests of one pytest run."""

    passed: int
    failed: list[str]  # and the files that could not be collected
    skipped: Counter[str]  # by reason
    not_run: int
    unfinished: list[str]  # the test in which the run ended


def read(file: Path) -> Outcomes:
    """The outcomes in `file`."""
    latest: dict[str, list[str]] = {}
    for line in file.read_text().splitlines():
        test, *state = json.loads(line)
        if latest.get(test) != ["failed"]:
            latest[test] = state

    def tests(wanted: str) -> list[str]:
        return [test for test, state in latest.items() if state[0] == wanted]

    return Outcomes(
        passed=len(tests("passed")),
        failed=tests("failed"),
        skipped=Counter(latest[test][1] for test in tests("skipped")),
        not_run=len(tests("collected")),
        unfinished=tests("started"),
    )


def pytest_collectreport(report: Any) -> None:
    _write_unless_passed(report)


def pytest_collection_finish(session: Any) -> None:
    for item in session.items:
        _write(item.nodeid, "collected")


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "started")


def pytest_runtest_logreport(report: Any) -> None:
    _write_unless_passed(report)
    if report.passed and report.when == "call":
        _write(report.nodeid, "passed")


def _write_unless_passed(report: Any) -> None:
    if report.failed:
        _write(report.nodeid, "failed")
    elif hasattr(report, "wasxfail"):
        _write(report.nodeid, "skipped", "expected to fail")
    elif report.skipped:
        _write(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))


def _write(*fields: str) -> None:
    with open(os.environ[FILE_VARIABLE], "a") as file:
        print(json.dumps(fields), file=file)
