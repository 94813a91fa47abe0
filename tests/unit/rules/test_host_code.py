"""`host-code`: the GPU waits while the user's code runs on the host."""

import pytest
from msgspec.structs import replace

from tests.unit.rules.builder import (
    LOOP,
    ON_CPU,
    case,
    info,
    line,
    phase,
    run_of,
    sample,
    table,
    traced,
    training,
    warning,
    window,
)
from utilcallbacks.rules.core.settling import Progress
from utilcallbacks.rules.diagnose import diagnose
from utilcallbacks.rules.host_code import RULE

SCORE = line(30, "score")
CALLER = line(10)


def helper_that_launches(seconds):
    """`score` has 5 s of host code, some in `rank`, and launches ops for `seconds`."""
    return in_step(
        sample("code", 2, SCORE, CALLER),
        sample("code", 3, line(40, "rank"), SCORE, CALLER),
        sample("launch", seconds, line(31, "score"), CALLER, idle_s=0),
    )


def in_step(*samples, **options):
    return run_of(traced(), training(*samples), **options)


@table(
    case(
        "a library's code in a helper",
        in_step(sample("code", 6, SCORE, CALLER, library="sklearn")),
        warning(
            "host-code",
            0.6,
            line=30,
            says="waits 60 ms a step for sklearn code in score, called from train.py:10",
            advises="tensors on the device",
            never="loader",
        ),
    ),
    case(
        "one line with two callers",
        in_step(
            sample("code", 4, SCORE, CALLER),
            sample("code", 2, SCORE, line(50, "estimate_loss"), line(11)),
        ),
        warning("host-code", 0.6, line=30),
    ),
    case("behind queued kernels", in_step(sample("code", 6, SCORE, idle_s=0))),
    case(
        "partly behind them",
        in_step(sample("code", 6, SCORE, idle_s=2)),
        warning("host-code", 0.2, line=30),
    ),
    case("10%", in_step(sample("code", 1, SCORE)), warning("host-code", 0.1, line=30)),
    case("under 10%", in_step(sample("code", 0.9, SCORE)), info("host-code", 0.09, line=30)),
    case("under 5%", in_step(sample("code", 0.4, SCORE))),
    case(
        "0.3 s of samples stand for the whole run",
        run_of(traced(), window(2, phase("step", 10), stacks=(sample("code", 0.3, SCORE),))),
        warning("host-code", 0.8, line=30),
    ),
    case(
        "fewer are not used",
        run_of(traced(), window(2, phase("step", 10), stacks=(sample("code", 0.29, SCORE),))),
    ),
    case("in one step only", in_step(sample("code", 3, SCORE, visits=1))),
    case("under 1 ms a step", run_of(traced(), training(sample("code", 3, SCORE), steps=4000))),
    case("on the CPU", in_step(sample("code", 6, SCORE), placement=ON_CPU)),
    case(
        "with no traced step",
        run_of(training(sample("code", 6, SCORE))),
        warning("host-code", 0.6, line=30),
    ),
    case(
        "with no traced step, under 2 ms a step may be an op",
        run_of(training(sample("code", 3, SCORE), steps=2000)),
    ),
    case(
        "with no utilization reading, the stream tells",
        run_of(traced(), training(sample("code", 6, SCORE), measured_s=0, queue_seen=True)),
        warning("host-code", 0.6, line=30),
    ),
    case(
        "in validation",
        run_of(
            traced(),
            training(
                phase("step", 6, mode="validation"),
                sample("code", 6, SCORE, mode="validation"),
                validations=3,
                validation_s=6,
                timed_s=4,
            ),
        ),
        warning("host-code", 0.6, line=30, says="2.0 s a validation"),
    ),
)
def test_code_in_the_step(run, expected):
    assert diagnose(run) == expected


@table(
    case(
        "a helper and what it calls are one finding",
        helper_that_launches(0.49),
        warning("host-code", 0.5, line=40),
    ),
    case(
        "unless it launches ops for over a tenth of that time",
        helper_that_launches(0.51),
        warning("host-code", 0.3, line=40),
        warning("host-code", 0.2, line=30),
    ),
    case(
        "two helpers are two",
        in_step(sample("code", 2, SCORE, CALLER), sample("code", 3, line(40, "rank"), line(11))),
        warning("host-code", 0.3, line=40),
        warning("host-code", 0.2, line=30),
    ),
    case(
        "small pieces add up",
        in_step(sample("code", 0.6, SCORE), sample("code", 0.7, line(40, "rank"))),
        warning("host-code", 0.13, line=40),
    ),
    case(
        "a lambda is named by its function",
        in_step(sample("code", 3, line(31, "<lambda>"), SCORE, library="python")),
        warning("host-code", 0.3, line=31, says="for host code in score"),
    ),
    case(
        "the Python around a library's ops is the cost of launching them",
        in_step(
            sample("launch", 6, CALLER, library="transformers"),
            sample("code", 3, CALLER, library="transformers"),
        ),
        warning("small-steps", 0.875),
    ),
    case(
        "unless it is most of that line",
        in_step(
            sample("launch", 2, CALLER, library="transformers"),
            sample("code", 7, CALLER, library="transformers"),
        ),
        warning("host-code", 0.7, line=10),
    ),
)
def test_what_counts_as_one_piece_of_code(run, expected):
    assert diagnose(run) == expected


def between_epochs(*samples, **options):
    """A run that spends 4 seconds outside its steps, in four pauses."""
    samples = [replace(one, phase="loop") for one in samples]
    return run_of(training(phase("loop", 4, waits=4), *samples, epoch_starts=3), **options)


@table(
    case(
        "after each epoch",
        between_epochs(sample("code", 4, SCORE, library="numpy", visits=4), **LOOP),
        warning(
            "host-code",
            0.4,
            line=30,
            says="1.0 s an epoch for numpy code in score",
            advises="monitor.validation()",
        ),
    ),
    case("once", between_epochs(sample("code", 4, SCORE, visits=1), **LOOP)),
    case("under 5%", between_epochs(sample("code", 4, SCORE, idle_s=0.4), **LOOP)),
    case(
        "short lines among ops, as in a validation that is not wrapped",
        between_epochs(sample("code", 0.8, SCORE), sample("launch", 3.2, SCORE), **LOOP),
    ),
    case("Lightning has hooks for that", between_epochs(sample("code", 4, SCORE))),
)
def test_code_between_the_epochs_of_a_plain_loop(run, expected):
    assert diagnose(run) == expected


@pytest.mark.parametrize(
    ("longest_step_s", "windows", "traces_ops", "is_settled"),
    [(0.1, 2, True, True), (0.3, 2, True, False), (0.3, 2, False, True), (0.3, 5, True, True)],
    ids=["even steps", "slow steps", "which will not be traced", "or have had their time"],
)
def test_it_is_not_logged_while_a_slow_step_may_yet_show_an_op(
    longest_step_s, windows, traces_ops, is_settled
):
    steps = phase("step", 2, longest=longest_step_s)
    run = run_of(
        traced(), [window(1, steps, steps=20, stacks=(sample("code", 2, SCORE),))] * windows
    )
    (finding,) = diagnose(run)
    assert RULE.is_settled(finding, Progress(run, traces_ops)) == is_settled
