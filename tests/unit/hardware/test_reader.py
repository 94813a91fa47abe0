"""What is read of one GPU at each tick, whoever made it."""

import pytest

from tests.unit.hardware.fakes import DEVICE, FakeBackend
from utilcallbacks.hardware.reader import GpuReader
from utilcallbacks.records.gpus import ThrottleReason

INTERVAL_S = 0.25


@pytest.fixture
def backend():
    return FakeBackend()


@pytest.fixture
def gpu(backend):
    return backend.gpus[0]


@pytest.fixture
def reader(backend, clock):
    return GpuReader(backend, DEVICE, interval=INTERVAL_S, detailed=False)


@pytest.fixture
def tick(reader, clock):
    def tick():
        clock.now += INTERVAL_S
        reader.read()
        return reader.latest

    return tick


@pytest.mark.parametrize(
    ("age_s", "expected"),
    [(0, [1] * 7 + [2, 3, 4, 5, 6, 7, 8]), (60, [1] * 9 + [4, 5, 6, 7, 8])],
    ids=["at first at every tick", "later at every fifth while it stands still"],
)
def test_how_often_memory_is_read(gpu, clock, tick, age_s, expected):
    clock.now += age_s
    seen = []
    for used in [1] * 7 + list(range(2, 9)):
        gpu.used_bytes = used
        seen.append(tick().used_bytes)
    assert seen == expected


def test_throttling_that_flickers_is_read_at_every_tick(gpu, clock, tick):
    clock.now += 60
    flicker = [ThrottleReason.SOFTWARE_THERMAL, *[ThrottleReason.NONE] * 3] * 5
    seen = []
    for reasons in flicker:
        gpu.reasons = reasons
        seen.append(tick().throttle_reasons)
    assert seen == flicker


@pytest.mark.parametrize(("failures", "unreadable"), [(2, ()), (3, ("utilization",))])
def test_a_reading_is_given_up_after_three_failures(gpu, reader, tick, failures, unreadable):
    for pct in [50, *[None] * failures, 50]:
        gpu.pct = pct
        tick()
    assert reader.gpu.unreadable == unreadable


def test_processes_are_listed_every_two_seconds(gpu, tick):
    for _ in range(int(10 / INTERVAL_S)):
        tick()
    assert gpu.listings == 5
