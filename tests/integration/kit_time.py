"""Checks on a report's findings about time. It imports no framework."""

import os
import re

import pytest

from tests.integration.kit import find, warnings

in_virtual_time = pytest.mark.usefixtures("virtual_time")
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
    """Check that nothing warns, in a run that was long enough for its speed to be judged."""
    assert warnings(report) == [], str(report)
    assert report.verdict.bottleneck is None
    assert "Too short" not in str(report), str(report)


def about(share):
    """A share of the run, to within the two points that an epoch's first and last step take."""
    return pytest.approx(share, abs=0.02)


def sampled(share):
    """A share that is estimated from stack samples, whose rate aims at an error of five points."""
    return pytest.approx(share, abs=0.05)


def said(finding):
    return f"{finding.message} {finding.advice}".lower()


def printed(caplog):
    """The log, a word for each message: a warning's code, "epoch" or "verdict"."""
    found = (
        re.match(r"(?:WARNING \[(.*?)\]|(epoch|verdict))", message) for message in caplog.messages
    )
    return [match[1] or match[2] for match in found if match]
