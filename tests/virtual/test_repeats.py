"""Short fits in a loop pool their timings, and say nothing twice."""

import time

import pytest

import utilcallbacks
from tests.integration.kit import find, warnings
from tests.integration.kit_time import printed
from tests.virtual.fake_torch import Loader
from utilcallbacks.records.findings import FindingError


def fit(torch, steps=8, batch_s=0.05, gpu_s=0.01, **options):
    def step():
        torch.launch(gpu_s)
        torch.gpu.synchronize()  # utilcallbacks: ignore

    return torch.fit(step, Loader(steps, batch_s), **options)


def test_fits_that_are_each_too_short_are_judged_together(torch, caplog, tmp_path):
    reports = [fit(torch, output_dir=tmp_path) for _ in range(40)]
    assert "Too short" in reports[0].verdict.summary
    assert warnings(reports[0]) == []
    assert find(reports[-1], "input-bound/no-workers").cost == pytest.approx(5 / 6, abs=0.03)
    assert "judged over 40 runs" in reports[-1].verdict.summary
    assert utilcallbacks.load(reports[-1].path) == reports[-1]
    words = printed(caplog)
    assert [words.count(word) for word in ("input-bound", "verdict", "epoch")] == [1, 2, 10]
    assert caplog.text.count("training on") == caplog.text.count("only what is new") == 1


def test_healthy_fits_stay_silent(torch):
    reports = [fit(torch, batch_s=0, gpu_s=0.05) for _ in range(20)]
    assert not any(map(warnings, reports))
    assert "Too short" not in reports[-1].verdict.summary


def test_a_fit_is_not_blamed_for_the_fault_of_those_before(torch):
    cases = [(0.05, 0.01)] * 10 + [(0, 0.06)] * 10
    reports = [fit(torch, batch_s=batch_s, gpu_s=gpu_s) for batch_s, gpu_s in cases]
    assert warnings(reports[9]) == ["input-bound/no-workers"]
    assert not any(map(warnings, reports[10:]))


def test_one_odd_fit_does_not_empty_the_pool(torch):
    reports = [fit(torch, batch_s=0.1 if number == 5 else 0.05) for number in range(7)]
    assert "judged over 6 runs" in reports[-1].verdict.summary


def test_two_calls_have_a_log_each(torch, caplog):
    fit(torch, 50)
    fit(torch, 50)
    assert printed(caplog) == ["input-bound", "epoch", "verdict"] * 2


@pytest.mark.parametrize(("steps", "gap_s"), [(1100, 0), (50, 70)], ids=["long", "far apart"])
def test_fits_in_a_slow_loop_have_a_log_each(torch, caplog, steps, gap_s):
    for _ in range(2):
        fit(torch, steps)
        time.sleep(gap_s)
    assert printed(caplog).count("input-bound") == printed(caplog).count("verdict") == 2


def test_each_named_fit_has_a_line(torch, caplog):
    for fold in range(15):
        report = fit(torch, name=f"fold {fold}")
    assert all(f"fold {fold}: epoch 0 |" in caplog.text for fold in range(15))
    assert report.run.start.name == "fold 14"


def test_fail_on_raises_also_for_a_warning_that_is_not_logged_again(torch):
    for _ in range(2):
        with pytest.raises(FindingError):
            fit(torch, 50, fail_on=("input-bound",))


def test_fits_of_one_step_get_traced(torch):
    for _ in range(2):
        fit(torch, 1)
    assert torch.traced == [("train", 0, 0)]
