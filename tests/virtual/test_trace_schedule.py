"""Which steps have their ops traced."""

import time

from tests.integration.kit import warnings
from tests.virtual.fake_gpu import TOTAL_BYTES


def steps_of(torch, seconds):
    return lambda: torch.launch(seconds) or torch.gpu.synchronize()


def traced_epochs(torch, wanted):
    return [epoch for mode, epoch, _ in torch.traced if mode == wanted]


def test_one_step_of_each_mode_in_ten_epochs_and_then_ever_fewer(torch):
    torch.fit(steps_of(torch, 0.01), 8, epochs=30, validation=4)
    expected = [*range(10), 11, 14, 17, 21, 26]
    assert traced_epochs(torch, "train") == traced_epochs(torch, "validation") == expected


def test_it_is_neither_an_epochs_first_or_last_step_nor_always_the_same(torch):
    torch.fit(steps_of(torch, 0.01), 5, epochs=5)
    assert [step % 5 for _, _, step in torch.traced] == [2, 2, 3, 1, 2]


def test_a_long_epoch_is_traced_after_each_interim_line(torch):
    torch.fit(steps_of(torch, 0.25), 140, report_interval=10)
    assert [round(step / 40) for _, _, step in torch.traced] == [0, 1, 2, 3]


def test_steps_that_become_slower_are_traced_again(torch):
    def step():
        torch.launch(0.02)
        if torch.step >= 100:
            torch.cpu_op(0.06)

    report = torch.fit(step, 200)
    assert 100 < torch.traced[1][2] < 125
    assert warnings(report) == ["cpu-op/cpu-inputs"]


def test_steady_steps_are_not(torch):
    torch.fit(steps_of(torch, 0.02), 200)
    assert torch.traced == [("train", 0, 2)]


def test_nothing_is_traced_with_trace_ops_off(torch):
    report = torch.fit(steps_of(torch, 0.02), trace_ops=False)
    assert torch.traced == []
    assert report.epochs[0].metrics["gpu/ops_on_gpu_pct"] is None


def test_nothing_is_traced_on_a_gpu_that_is_nearly_full(torch):
    torch.engine.in_use_bytes = int(0.92 * TOTAL_BYTES)
    report = torch.fit(steps_of(torch, 0.02))
    assert torch.traced == []
    assert "tracing needs memory" in str(report)


def test_the_time_that_tracing_takes_is_no_cost(torch, monkeypatch):
    end = torch.engine.fake_tracer.end
    monkeypatch.setattr(
        torch.engine.fake_tracer, "end", lambda failed: time.sleep(1) or end(failed)
    )
    report = torch.fit(steps_of(torch, 0.05), 20, epochs=4)
    assert warnings(report) == []
    assert round(report.epochs[-1].metrics["gpu/step_ms"]) == 50
