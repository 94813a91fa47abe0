"""What scenarios about time share. It imports no framework."""

import contextlib
import os
import re
import time

import pytest

from tests.integration.kit import find, warnings

needs_two_cores = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="the advice is different on one core"
)


def blamed(report, wanted, *others):
    """The finding `wanted`, having checked that it is the bottleneck and what else warns."""
    assert warnings(report) == [wanted, *others], str(report)
    finding = find(report, wanted)
    assert report.verdict.bottleneck == finding.code
    return finding


def silent(report):
    assert warnings(report) == [], str(report)
    assert report.verdict.bottleneck is None


def said(finding):
    return f"{finding.message} {finding.advice}".lower()


def printed(caplog):
    """The log, a word for each message: a warning's code, "epoch" or "verdict"."""
    found = (
        re.match(r"utilcallbacks: (?:WARNING \[(.*?)\]|(epoch|verdict))", message)
        for message in caplog.messages
    )
    return [match[1] or match[2] for match in found if match]


def compute(seconds):
    """Use this much CPU time, however long that takes beside other processes."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(number * number for number in range(100))


@contextlib.contextmanager
def confined_to(count):
    """Let this thread, and what it starts, use only so many cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
