"""`stalled`: steps have stopped finishing."""

import pytest
from msgspec.structs import replace

from tests.unit.rules.builder import (
    case,
    line,
    record_of,
    report_of,
    run_of,
    table,
    training,
    warning,
)
from utilcallbacks.records.events import Stall
from utilcallbacks.records.job import Hang
from utilcallbacks.rules.diagnose import diagnose


def stall(where="step", site=None, **fields):
    return Stall(45, 1200, where, site or line(7), **fields)


@pytest.mark.parametrize(
    ("where", "says", "advises"),
    [
        ("input", "waits for a batch", "stuck worker"),
        ("epoch-start", "waits for a batch", "stuck worker"),
        ("step", "in a training step", "what this line waits for"),
        ("validation", "in a validation step", "what this line waits for"),
        ("checkpoint", "saving a checkpoint", "disk"),
        ("logging", "in a logger", "connection"),
        ("callback", "in a callback", "py-spy"),
        ("loop", "between steps", "py-spy"),
    ],
)
def test_the_advice_fits_the_phase(where, says, advises):
    assert diagnose(run_of(stall(where))) == [
        warning("stalled", line=7, says=says, advises=advises)
    ]


@table(
    case("steps finish", run_of(training())),
    case(
        "all that is known",
        run_of(stall(inside="acquire", util_pct=0)),
        warning(
            "stalled",
            line=7,
            says=["for 45.0 s, after 1,200 did", ", in acquire.", "reads 0% busy"],
        ),
    ),
    case(
        "twice on one line",
        run_of(stall(), replace(stall(), step=1500)),
        warning("stalled", line=7, says="1,200", never="busy"),
    ),
    case(
        "on two lines",
        run_of(stall(), stall(site=line(9))),
        warning("stalled", line=9),
        warning("stalled", line=7),
    ),
)
def test_one_finding_for_each_line(run, expected):
    assert diagnose(run) == expected


def hung(state, ranks=(1,), **fields):
    """A job in which both ranks stalled, and rank 0 found out whom they wait for."""
    waiting = stall(site=line(20))
    return [record_of(waiting, Hang(state, ranks, stall(**fields))), record_of(waiting)]


@table(
    case(
        "one is behind",
        hung("behind"),
        warning("stalled", line=7, ranks=[1], says="The other ranks wait for rank 1"),
    ),
    case(
        "one does not answer",
        hung("silent"),
        warning("stalled", ranks=[1], says="no answer from rank 1", advises="out-of-memory kill"),
    ),
    case(
        "one has no monitor",
        hung("unwatched"),
        warning("stalled", ranks=[1], advises="every rank a monitor"),
    ),
    case(
        "one has ended",
        hung("ended"),
        warning("stalled", ranks=[1], advises="same number of batches"),
    ),
    case(
        "all are in a collective",
        hung("together", (0, 1), inside="a collective"),
        warning("stalled", line=7, ranks=[0, 1], advises="in the same order"),
    ),
    case("one saves or compiles", hung("excused")),
)
def test_a_job_has_one_finding_about_the_rank_that_hangs(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected
