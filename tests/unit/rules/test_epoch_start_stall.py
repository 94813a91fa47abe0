"""`epoch-start-stall`: each epoch waits for its first batch."""

from tests.unit.rules.builder import (
    TENSORFLOW,
    case,
    info,
    line,
    phase,
    run_of,
    sample,
    table,
    training,
    warning,
    window,
)
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.rules.diagnose import diagnose

STALL = "epoch-start-stall"
RESTART = "epoch-start-stall/worker-restart"
SAMPLER = line(60, "__iter__")


def stalling(*samples, each_s=0.5, starts=4, longest=None, kind="dataloader", **pipeline):
    """A run whose later epochs each wait `each_s` at their start.

    The first epoch's start fell in the warm-up and is taken to be as long. So the defaults cost
    5 x 0.5 s of 10.5 s, which is 0.2381.
    """
    waiting = phase("epoch-start", starts * each_s, waits=starts, longest=longest)
    source = Pipeline("train", kind, **{"batches": 100} | pipeline)
    framework = {} if kind == "dataloader" else TENSORFLOW
    return run_of(source, training(waiting, *samples, epoch_starts=starts), **framework)


@table(
    case(
        "workers restart",
        stalling(workers=2),
        warning(
            RESTART, 0.2381, says=["waits 500 ms", "2 workers"], advises="persistent_workers=True"
        ),
    ),
    case(
        "they persist",
        stalling(workers=2, persistent=True),
        warning(STALL, 0.2381, advises="one-off work"),
    ),
    case(
        "Keras restarts processes",
        stalling(kind="pydataset", workers=2, processes=True),
        warning(RESTART, 0.2381, says="PyDataset", advises="use_multiprocessing=False"),
    ),
    case(
        "a shuffle buffer",
        stalling(kind="tf.data", shuffle_buffer=10_000, batch_size=32),
        warning(
            f"{STALL}/shuffle-buffer",
            0.2381,
            says="10,000 samples",
            advises=["before the costly stage", "cache()", "mixes less well"],
        ),
    ),
    case(
        "a buffer of two batches",
        stalling(kind="tf.data", shuffle_buffer=64, batch_size=32),
        warning(STALL, 0.2381),
    ),
    case(
        "20 batches",
        stalling(batches=20),
        warning(f"{STALL}/few-batches", 0.2381, says="only 20 batches", advises="epochs longer"),
    ),
    case("21 batches", stalling(batches=21), warning(STALL, 0.2381)),
    case(
        "length unknown",
        stalling(batches=None),
        warning(f"{STALL}/few-batches", 0.2381, says="only 20 batches"),
    ),
    case(
        "the user's own code",
        stalling(sample("code", 2, SAMPLER, phase="epoch-start"), workers=2),
        warning(STALL, 0.2381, line=60, says="goes to __iter__", advises="Do that work once"),
    ),
)
def test_the_cause(run, expected):
    assert diagnose(run) == expected


def one_start(first_s):
    """A run of two epochs. The second waits 2 s at its start, and the first waited `first_s`."""
    first = window(0, phase("epoch-start", first_s, waits=1), steps=3, warm_up=True)
    return run_of(first, training(phase("epoch-start", 2, waits=1), epoch_starts=1))


@table(
    case("over 10%", stalling(each_s=0.25), warning(STALL, 0.122)),
    case("under 10%", stalling(each_s=0.2), info(STALL, 0.098)),
    case("under 5%", stalling(each_s=0.1)),
    case("one late epoch", stalling(longest=1.9)),
    case("the only later start is like the first", one_start(2), warning(STALL, 0.3333)),
    case("it is far longer than the first", one_start(0.05)),
    case("50 ms in a DataLoader", stalling(each_s=0.05, starts=40), warning(STALL, 0.204)),
    case("50 ms in tf.data is Keras's own", stalling(each_s=0.05, starts=40, kind="tf.data")),
    case(
        "70 ms in tf.data", stalling(each_s=0.07, starts=40, kind="tf.data"), warning(STALL, 0.285)
    ),
    case("arrays need no starting", stalling(kind="arrays")),
    case("Keras pauses to stop its threads", stalling(each_s=0.2, kind="pydataset", workers=4)),
    case(
        "a stall beyond that pause",
        stalling(kind="pydataset", workers=4),
        warning(STALL, 0.1857, says="390 ms"),
    ),
    case(
        "Keras drops the last iterator",
        stalling(sample("framework", 2, phase="epoch-start"), kind="tf.data"),
    ),
)
def test_the_cost(run, expected):
    assert diagnose(run) == expected
