"""The host's RAM: its metric, and growth as against a cache."""

import pytest

from tests.integration.kit import find, warnings
from tests.virtual.fake_torch import MIB

GROWTH = "memory-growth/host-ram"


def holding(torch, mib):
    """A step after which the process holds `mib()` more than it did at the start."""
    start = torch.ram_bytes

    def step():
        torch.launch(0.1)
        torch.gpu.synchronize()
        torch.ram_bytes = start + int(mib() * MIB)

    return step


def test_each_epoch_has_its_highest_reading(torch):
    report = torch.fit(holding(torch, lambda: 300 * (25 <= torch.step < 35)), 20, epochs=3)
    assert [epoch.metrics["host/ram_mib"] for epoch in report.epochs] == [500, 800, 500]


@pytest.mark.parametrize("epochs", [2, 6])
def test_a_leak_in_each_step(torch, epochs):
    report = torch.fit(holding(torch, lambda: 5 * torch.step), 40, epochs=epochs)
    assert warnings(report) == [GROWTH]
    assert "this process grows by 5.0 MiB a step" in find(report, GROWTH).message


def test_one_epoch_cannot_tell_a_leak_from_a_cache(torch):
    report = torch.fit(holding(torch, lambda: 5 * torch.step), 40)
    assert (warnings(report), find(report, GROWTH).severity) == ([], "info")


def test_a_leak_once_an_epoch(torch):
    report = torch.fit(holding(torch, lambda: 200 * torch.epoch), 5, epochs=4)
    assert warnings(report) == [GROWTH]


@pytest.mark.parametrize(("mib_a_fit", "expected"), [(200, [GROWTH]), (20, [])])
def test_a_leak_from_fit_to_fit(torch, mib_a_fit, expected):
    for _ in range(12):
        report = torch.fit(holding(torch, lambda: mib_a_fit), 5)
    assert warnings(report) == expected


def test_a_first_epoch_that_ram_will_not_last_is_warned_of_in_time(torch):
    with pytest.raises(RuntimeError, match="host RAM"):
        torch.fit(holding(torch, lambda: 50 * torch.step), 1000, fail_on=["memory-growth"])
    assert torch.step < 100


@pytest.mark.parametrize(
    "mib",
    [
        lambda step: 20 * min(step, 40),
        lambda step: 20 * (step % 40),
        lambda step: 800 * (step > 70),
        lambda step: step / 4,
    ],
    ids=["a-cache", "freed-each-epoch", "one-jump", "creep"],
)
def test_healthy_use_is_never_logged(torch, caplog, mib):
    report = torch.fit(holding(torch, lambda: mib(torch.step)), 40, epochs=5)
    assert warnings(report) == []
    assert "memory-growth" not in caplog.text
