"""`memory-growth`: memory in use rises from step to step."""

from tests.unit.rules.builder import (
    MIB,
    ON_CPU,
    case,
    gpu,
    info,
    on_platform,
    run_of,
    table,
    training,
    warning,
)
from utilcallbacks.records.events import End, Epoch
from utilcallbacks.records.placement import HostRam, RamPoint, ValidationMemory
from utilcallbacks.records.pooled import Pooled
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.rules.diagnose import diagnose

GROWTH = "memory-growth"


def epochs(*levels_by_epoch, **options):
    """A run on a GPU of 10 GiB. Each list is an epoch's memory in use after each step, in MiB."""
    entries = []
    step = 0
    for number, levels in enumerate(levels_by_epoch):
        points = tuple((step + n, int(mib * MIB)) for n, mib in enumerate(levels, 1))
        entries += [training(after_steps=points), Epoch(number, 10 * (number + 1), {})]
        step += len(levels)
    return run_of(gpu(), entries, **options)


def creeping(mib):
    """A run whose memory grows by `mib` in every thousand steps."""
    points = tuple((1000 * n, n * mib * MIB) for n in range(10))
    return run_of(gpu(), training(after_steps=points))


def rising(by, steps=10, start=100):
    return [start + by * step for step in range(1, steps + 1)]


@table(
    case("level", epochs([100] * 10)),
    case(
        "10 MiB a step",
        epochs(rising(10)),
        warning(
            GROWTH,
            says=["10.0 MiB a step", "reached 200.0 MiB", "full in about 1,004 steps"],
            advises="Detach",
            never="freed",
        ),
    ),
    case("six readings", epochs(rising(10, steps=6)), warning(GROWTH)),
    case("five readings", epochs(rising(10, steps=5))),
    case("over 2 MiB in all", epochs(rising(0.25)), warning(GROWTH)),
    case("a list of losses", epochs(rising(0.2))),
    case("under two million steps from full", creeping(6), warning(GROWTH)),
    case("over two million", creeping(5)),
    case("a metric's predictions, in a test", epochs(rising(10), task="test")),
    case("more, in a test", epochs(rising(20), task="test"), warning(GROWTH, never="losses")),
    case("one jump", epochs([100] * 5 + [900] * 5)),
    case("it levels off", epochs(rising(10, steps=5) + [150] * 5)),
    case("batches of varying length", epochs([100, 400, 120, 200, 500, 150, 300, 600, 200, 400])),
    case(
        "freed after each epoch",
        epochs(rising(10), rising(10)),
        warning(GROWTH, says="freed at the end of each epoch"),
    ),
    case("a cache that fills in the first epoch", epochs(rising(10), [200] * 10)),
    case(
        "once an epoch",
        epochs(*[[mib] * 10 for mib in (100, 200, 300, 400)]),
        warning(GROWTH, says="10.0 MiB a step"),
    ),
    case("over three epochs only", epochs(*[[mib] * 10 for mib in (100, 200, 300)])),
    case("through a few short epochs", epochs([10, 20, 30], [40, 50, 60]), warning(GROWTH)),
    case(
        "the GPU's size is unknown",
        run_of(training(after_steps=tuple((n, n * MIB) for n in range(10)))),
        warning(GROWTH, never="full"),
    ),
    case("on the CPU", epochs(rising(10), placement=ON_CPU)),
)
def test_growth_in_training(run, expected):
    assert diagnose(run) == expected


def test_a_mac_is_not_full_at_what_it_recommends():
    points = tuple((step, (100 + 10 * step) * MIB) for step in range(11))
    run = run_of(on_platform("mps"), training(after_steps=points))
    says = "passes the most that macOS recommends in about 1,004 steps"
    assert diagnose(run) == [warning("memory-growth", says=says, never="card")]


def validating(mib):
    return run_of(gpu(), ValidationMemory(tuple((step, step * mib * MIB) for step in range(11))))


@table(
    case("over 1% of the GPU", validating(11), warning(GROWTH, says="11.0 MiB a validation step")),
    case("a metric's predictions", validating(10)),
)
def test_growth_in_validation(run, expected):
    assert diagnose(run) == expected


def in_ram(*levels_by_epoch, workers=False, persistent=False, available=10_000, end=(), **options):
    """Each list is the MiB in RAM after each step of an epoch: its own, or its `workers`'."""
    entries = [Pipeline("train", "dataloader", batches=20, persistent=persistent)]
    step = 0
    for number, levels in enumerate(levels_by_epoch):
        pairs = [(0, mib * MIB) if workers else (mib * MIB, 0) for mib in levels]
        points = tuple(RamPoint(step + n, *pair) for n, pair in enumerate(pairs, 1))
        entries.append(training(ram=HostRam(max(levels) * MIB, available * MIB, points)))
        entries += [Epoch(number, 10 * (number + 1), {})] * options.get("ended", True)
        step += len(levels)
    return run_of(entries, end, **options)


ON_HOST = "memory-growth/host-ram"
LEAKING = [rising(20, start=start) for start in (100, 300, 500, 700)]
SLOWING = [rising(80), rising(40, start=900), rising(20, start=1300), rising(15, start=1500)]


def after_runs(*levels):
    return Pooled(ram=tuple(RamPoint(10 * n, mib * MIB, 0) for n, mib in enumerate(levels, 1)))


@table(
    case("200 MiB an epoch", in_ram(*LEAKING), warning(ON_HOST, says="20.0 MiB a step")),
    case("on the CPU", in_ram(*LEAKING, placement=ON_CPU), warning(ON_HOST)),
    case("the only epoch may fill a cache", in_ram(rising(20)), info(ON_HOST, says="a cache")),
    case("predictions", in_ram(rising(20), task="predict")),
    case("in a first epoch that goes on", in_ram(rising(20), ended=False)),
    case(
        "which RAM will not last", in_ram(rising(20), ended=False, available=100), warning(ON_HOST)
    ),
    case("a cache", in_ram(rising(100), [1100] * 10, [1100] * 10, [1100] * 10)),
    case("a cache, and then a leak", in_ram(rising(500), rising(20, start=5100)), warning(ON_HOST)),
    case("it begins late", in_ram(*[[100] * 10] * 6, *LEAKING), warning(ON_HOST)),
    case("over three epochs", in_ram(*LEAKING[:3]), warning(ON_HOST)),
    case("a cache that fills ever more slowly", in_ram(*SLOWING)),
    case("that of each worker", in_ram(*SLOWING, workers=True, persistent=True)),
    case("in their second epoch", in_ram(*SLOWING[:2], workers=True, persistent=True)),
    case("a cache, in a fit that fails", in_ram(rising(20), ended=False, end=End(9, "failed"))),
    case("over runs in a loop", run_of(after_runs(100, 300, 500)), warning(ON_HOST)),
    case("a first run that loads the data", run_of(after_runs(100, 900, 910, 915))),
    case("workers that restart", in_ram(*[rising(50)] * 4, workers=True)),
    case("those of a growing epoch", in_ram(rising(20), rising(50), workers=True)),
    case(
        "workers that persist",
        in_ram(*LEAKING, workers=True, persistent=True),
        warning(ON_HOST, says="the loader's workers"),
    ),
)
def test_growth_on_the_host(run, expected):
    assert diagnose(run) == expected
