"""`communication-bound`: every rank of a job spends long in collectives."""

from tests.unit.rules.builder import case, info, record_of, report_of, table, training, warning
from utilcallbacks.records.job import Waits

BOUND = "communication-bound"


def rank(held_s, steps=100, **waits):
    return record_of(training(steps=steps), Waits({"step": held_s}, **waits))


# 2 ms a step is not counted, as no exchange is quicker.
@table(
    case(
        "half of each step",
        [rank(5), rank(5)],
        warning(
            BOUND,
            0.48,
            ranks=[0, 1],
            says="at least 50 ms a step",
            advises=["accumulation", "network"],
        ),
    ),
    case("25%", [rank(2.7), rank(2.7)], warning(BOUND, 0.25)),
    case("under 25%", [rank(2.6), rank(2.6)]),
    case("over 10 ms a step", [rank(8, steps=700), rank(8, steps=700)], warning(BOUND, 0.66)),
    case("under 10 ms a step", [rank(8, steps=1000), rank(8, steps=1000)], info(BOUND, 0.6)),
    case("hidden behind the backward pass", [rank(0.2, aside_s=8), rank(0.2, aside_s=8)]),
    case(
        "beside a straggler",
        [rank(7), rank(5)],
        warning(BOUND, 0.48),
        warning("straggler/gpu-work", 0.2, ranks=[1]),
    ),
    case(
        "a missing rank may be the cause",
        [rank(5), rank(5), None],
        warning(
            BOUND, 0.48, says="waiting for rank 2", advises="monitor every rank", never="network"
        ),
    ),
    case("a rank whose collectives were not timed", [rank(5), record_of(training())]),
    case(
        "the idle time is not also small steps",
        [record_of(training(idle_s=5), Waits({"step": 5}))] * 2,
        warning(BOUND, 0.48),
    ),
)
def test_communication_bound(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected
