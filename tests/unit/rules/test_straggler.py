"""`straggler`: the ranks of a job wait for a slow one. A case holds the record of each rank."""

from tests.unit.rules.builder import (
    ON_CPU,
    case,
    gpu,
    info,
    line,
    phase,
    record_of,
    report_of,
    sample,
    table,
    traced,
    training,
    warning,
    window,
    work,
)
from utilcallbacks.records.environment import Build
from utilcallbacks.records.job import Waits
from utilcallbacks.records.setup import Pipeline

GPU_WORK = "straggler/gpu-work"


def rank(held_s, *entries, steps=None, **options):
    """A rank that collectives hold up for `held_s` of its ten seconds, while its GPU reads busy."""
    return record_of(*entries, steps or training(), Waits({"step": held_s}), **options)


def batches(size):
    return Pipeline("train", "dataloader", batch_size=size, workers=0)


def starved(seconds):
    return training(phase("input", seconds, waits=100))


@table(
    case("ranks that wait alike", [rank(0.5), rank(0.6), rank(0.7), rank(0.8)]),
    case(
        "one of two",
        [rank(5), rank(0.2)],
        warning(
            GPU_WORK,
            0.48,
            ranks=[1],
            says=[
                "Rank 0 waits 48 ms a step for rank 1 (node, cuda:0)",
                "counts as busy time",
                "98 ms a step, against 50 ms",
            ],
        ),
    ),
    case(
        "two of four",
        [rank(0.2), rank(5), rank(5), rank(0.2)],
        warning(GPU_WORK, 0.48, ranks=[0, 3], says="2 ranks wait"),
    ),
    case(
        "one quick rank makes no stragglers of the rest", [rank(0.4), rank(5), rank(0.4), rank(0.4)]
    ),
    case(
        "the cost is the gap to the next slowest",
        [rank(5), rank(0.2), rank(4), rank(5)],
        warning(GPU_WORK, 0.38, ranks=[1]),
    ),
    case("10%", [rank(1), rank(0)], warning(GPU_WORK, 0.1)),
    case("under 10%", [rank(0.9), rank(0)], info(GPU_WORK, 0.09)),
    case("under 5%", [rank(0.4), rank(0)]),
    case(
        "under 2 ms a step",
        [rank(1.9, steps=training(steps=1000)), rank(0, steps=training(steps=1000))],
    ),
    case("the other rank's record is missing", [rank(2), None]),
    case(
        "too short to judge",
        [
            record_of(window(0.7, phase("step", 0.7)), Waits({"step": held_s}))
            for held_s in (0.5, 0)
        ],
    ),
    case("one long wait", [record_of(training(), Waits({"step": 5}, longest_s=5)), rank(0)]),
    case("waiting for a checkpoint", [rank(0), record_of(training(), Waits({"checkpoint": 5}))]),
    case(
        "collectives on another stream",
        [record_of(training(), Waits(aside_s=seconds)) for seconds in (8, 3)],
        warning(GPU_WORK, 0.5, ranks=[1]),
    ),
)
def test_who_is_slow(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected


@table(
    case(
        "its own finding, with the line",
        [rank(6), rank(0, traced(), steps=training(sample("code", 6, line(7))))],
        warning(
            "straggler/host-code",
            0.6,
            line=7,
            ranks=[1],
            says="The cause is host-code",
            advises="tensors on the device",
        ),
    ),
    case(
        "its loader",
        [rank(5), rank(0, batches(32), steps=starved(5))],
        warning(
            "straggler/input-bound", 0.5, says="input-bound/no-workers", advises="num_workers="
        ),
    ),
    case(
        "its loader, while the other GPU reads idle",
        [rank(5, steps=training(idle_s=5)), rank(0, steps=starved(5))],
        warning("straggler/input-bound", 0.5, ranks=[1]),
    ),
    case(
        "its loader, in a job on the CPU",
        [rank(5, placement=ON_CPU), rank(0, steps=starved(5), placement=ON_CPU)],
        warning("straggler/input-bound", 0.5, ranks=[1], says="The model waits"),
    ),
    case(
        "a phase with no finding of its own",
        [rank(4), rank(0, steps=training(phase("loop", 4, waits=100)))],
        warning(
            "straggler/loop-overhead",
            0.4,
            says="40 ms a step longer between its steps",
            advises="share it out",
        ),
    ),
    case(
        "more batches",
        [rank(4), rank(0, steps=training(steps=170))],
        warning("straggler/uneven-inputs", 0.4, advises="same number of batches"),
    ),
    case(
        "larger batches",
        [rank(4, batches(32)), rank(0, batches(64))],
        warning("straggler/uneven-inputs", 0.4, says="64, against 32"),
    ),
    case(
        "another kind of GPU",
        [rank(4, gpu()), rank(0, gpu(name="T4"))],
        warning(GPU_WORK, 0.4, says="T4, against A100", advises="one kind"),
    ),
    case(
        "no evidence of a cause",
        [rank(4), rank(0, steps=training(idle_s=5))],
        warning("straggler", 0.4, ranks=[1], advises="code that the others skip"),
    ),
    case(
        "it is on the CPU",
        [rank(8), rank(0, Build("torch", "2.6.0", gpus=1), placement=ON_CPU)],
        warning("straggler/gpu-not-used", 0.8, ranks=[1]),
        warning("gpu-not-used/not-selected", ranks=[1]),
    ),
)
def test_why_it_is_slow(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected


BLOCKED = training(sample("sync", 5, line(7)), idle_s=5)


@table(
    case(
        "an idle GPU on the rank that waits",
        [rank(5, steps=training(idle_s=5)), rank(0)],
        warning(GPU_WORK, 0.5, never="busy time"),
    ),
    case(
        "a read that waits for the collective",
        [rank(5, traced(work("host-sync/scalar-read")), steps=BLOCKED), rank(0)],
        warning(GPU_WORK, 0.5),
    ),
    case(
        "a callback that does",
        [
            record_of(
                training(phase("callback", 5, waits=100, name="Gather")), Waits({"callback": 5})
            ),
            rank(0),
        ],
        warning(GPU_WORK, 0.5),
    ),
    case(
        "a start of an epoch that does",
        [
            record_of(
                training(phase("epoch-start", 2, waits=4), epoch_starts=4),
                Waits({"epoch-start": 2}),
            ),
            rank(0),
        ],
        warning(GPU_WORK, 0.2),
    ),
    case(
        "code that would only wait longer",
        [rank(6, traced(), steps=training(sample("code", 2, line(7)))), rank(0)],
        warning(GPU_WORK, 0.6),
    ),
    case("a loader that would", [rank(6, steps=starved(2)), rank(0)], warning(GPU_WORK, 0.6)),
    case(
        "an op on the CPU stands, though its fix would gain nothing",
        [
            rank(6, traced(work("cpu-op/cpu-inputs", seconds=0.02)), steps=training(idle_s=2)),
            rank(0),
        ],
        warning(GPU_WORK, 0.6),
        warning("cpu-op/cpu-inputs", 0, line=7, ranks=[0]),
    ),
    case(
        "a fault of all ranks stands",
        [rank(1.5, steps=starved(6)), rank(0, steps=starved(6))],
        warning("input-bound", 0.6, ranks=[0, 1]),
        warning("straggler", 0.15, ranks=[1]),
    ),
    case(
        "ignoring it leaves its cause",
        [rank(5, ignore=("straggler",)), rank(0, steps=starved(5))],
        warning("input-bound", 0.5, ranks=[1]),
    ),
)
def test_waiting_is_not_blamed_on_the_rank_that_waits(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected


def slowing(held_s):
    """A rank that runs for 30 minutes at 20 ms a step, and then for two at 100 ms."""
    return record_of(
        [training(steps=500), Waits()] * 180, [training(), Waits({"step": held_s})] * 12
    )


@table(
    case(
        "80% since then",
        [slowing(8), slowing(0)],
        warning(GPU_WORK, 0.8, ranks=[1], says="since steps became slower"),
    ),
    case("under 20%", [slowing(1.9), slowing(0)]),
)
def test_a_rank_that_becomes_slow_late_is_not_diluted(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected


def test_the_verdict_names_the_slow_rank(tmp_path):
    verdict = report_of(tmp_path, rank(5), rank(0)).verdict
    assert verdict.bottleneck == "straggler"
    assert "straggler/gpu-work on rank 1, at about 50% of the run" in verdict.summary
