"""When the log's lines appear, and when `fail_on` ends a fit."""

import re
import time

import pytest

from tests.integration.kit import warnings
from tests.integration.kit_time import printed
from tests.virtual.clock import START
from tests.virtual.fake_torch import Loader
from tests.virtual.libraries import dispatch
from utilcallbacks.records.findings import FindingError


@pytest.fixture
def logged_at(torch, caplog):
    """A function that gives the seconds into the fit of each line with some text."""
    caplog.handler.addFilter(note := lambda line: setattr(line, "at", torch.clock.now()) or True)
    yield lambda text: [line.at - START for line in caplog.records if text in line.message]
    caplog.handler.removeFilter(note)


def test_the_first_line_comes_before_the_first_step(torch, logged_at):
    torch.fit(lambda: time.sleep(1), 1)
    assert logged_at("training on cuda:0 (Fake GPU, 16.0 GiB)") == [0]


def test_a_long_epoch_has_interim_lines(torch, logged_at, caplog):
    torch.fit(lambda: torch.launch(0.05), Loader(350, 0.1), report_interval=10)
    assert logged_at("epoch 0, step ") == pytest.approx([10, 20, 30], abs=1.5)
    assert caplog.text.count("| GPU 50% |") == 4


def test_short_epochs_have_their_lines_thinned_out(torch, caplog):
    torch.fit(lambda: torch.launch(0.25) or torch.gpu.synchronize(), 4, epochs=50)
    epochs = [int(number) for number in re.findall(r"epoch (\d+) \|", caplog.text)]
    assert epochs == [*range(10), 39, 49]


@pytest.mark.parametrize(
    ("gpu_s", "earliest", "latest"),
    [(0.025, 1.5, 3), (0.085, 30, 39)],
    ids=["a clear cost soon", "a marginal one once it has settled"],
)
def test_a_warning_is_logged_once_and_mid_fit(torch, logged_at, gpu_s, earliest, latest):
    torch.fit(lambda: torch.launch(gpu_s), Loader(450, 0.1))
    (at,) = logged_at("WARNING [input-bound]")
    assert earliest < at < latest


def test_a_marginal_cost_in_a_short_fit_is_logged_at_its_end(torch, caplog):
    torch.fit(lambda: torch.launch(0.085), Loader(50, 0.1))
    assert printed(caplog) == ["epoch", "input-bound", "verdict"]


def test_small_steps_wait_for_a_better_explanation(torch, logged_at):
    torch.fit(lambda: torch.launch(0.01) or dispatch(0.1), 150)
    (at,) = logged_at("WARNING [small-steps]")
    assert 10 < at < 13.5


def test_a_warning_that_did_not_hold_is_taken_back(torch, caplog):
    def step():
        torch.launch(0.1)
        loader.batch_s *= torch.step < 15

    loader = Loader(400, 0.2)
    assert warnings(torch.fit(step, loader)) == []
    assert "The input-bound warning above did not hold" in caplog.messages[-1]


@pytest.mark.parametrize("named", ["input-bound", "warning"])
def test_fail_on_ends_the_fit_as_the_warning_is_logged(torch, logged_at, named):
    with pytest.raises(FindingError, match="input-bound"):
        torch.fit(lambda: torch.launch(0.025), Loader(450, 0.1), fail_on=(named,))
    assert logged_at("WARNING [input-bound]") == logged_at("verdict") == [torch.clock.elapsed]
    assert torch.step < 30
    assert warnings(torch.report) == ["input-bound/no-workers"]


def test_fail_on_raises_at_the_end_for_a_warning_that_comes_then(torch):
    with pytest.raises(FindingError, match="input-bound"):
        torch.fit(lambda: torch.launch(0.085), Loader(50, 0.1), fail_on=("input-bound",))
    assert torch.step == 50


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fail_on": ("host-code",)}, ["input-bound/no-workers"]),
        ({"fail_on": ("warning",), "ignore": ("input-bound",)}, []),
    ],
    ids=["another code", "an ignored one"],
)
def test_fail_on_lets_other_findings_pass(torch, options, expected):
    report = torch.fit(lambda: torch.launch(0.025), Loader(50, 0.1), **options)
    assert warnings(report) == expected


def test_fail_on_a_stall_raises_after_the_step_that_hung(torch):
    with pytest.raises(FindingError, match="stalled"):
        torch.fit(lambda: time.sleep(2 * (torch.step == 6)), stall_timeout=1, fail_on=("stalled",))
    assert torch.step == 7
