"""The watchdog speaks while the run hangs, and not for what is rightly slow."""

import time

import pytest

from tests.integration.kit import find, warnings
from tests.virtual.libraries import library_call

compile_graph = library_call("torch/_inductor/compile_fx.py", "compile_fx")
save = library_call("torch/serialization.py", "save")
call_graph = library_call("tensorflow/python/eager/execute.py", "quick_execute")


def fit_with_pause(torch, pause, at=6, step_s=0.1, **options):
    """Train with one call of `pause`, in step `at`."""

    def step():
        torch.launch(step_s)
        torch.gpu.synchronize()
        if torch.step == at:
            pause()

    return torch.fit(step, at + 4, **options)


def in_phase(torch, kind, seconds):
    def pause():
        with torch.monitor.phase(kind, name="Slow"):
            time.sleep(seconds)

    return pause


def has_stalled(report):
    return "stalled" in warnings(report)


@pytest.mark.parametrize(
    ("at", "options", "quiet_s", "logged_s"),
    [
        (6, {}, 29, 31),
        (6, {"stall_timeout": 0.6}, 0.4, 0.8),
        (150, {"stall_timeout": 0.6, "sample_interval": 10}, 0.4, 0.8),
        (6, {"step_s": 5, "sample_interval": 10}, 44, 47),
    ],
    ids=["by default", "with a timeout", "late in a fit", "ten times the longest step"],
)
def test_a_hang_is_logged_once_while_it_lasts(torch, caplog, at, options, quiet_s, logged_s):
    def hang():
        time.sleep(quiet_s)
        assert "[stalled]" not in caplog.text
        time.sleep(logged_s - quiet_s)
        assert "[stalled]" in caplog.text
        time.sleep(5)

    finding = find(fit_with_pause(torch, hang, at, **options), "stalled")
    assert (finding.file, finding.source) == (__file__, "time.sleep(logged_s - quiet_s)")
    assert "training step" in finding.message
    assert f" {at}" in finding.message
    assert caplog.text.count("WARNING [stalled]") == 1


def test_a_slow_first_step_is_no_stall(torch):
    assert not has_stalled(fit_with_pause(torch, lambda: time.sleep(5), 0, stall_timeout=0.6))


@pytest.mark.parametrize("work", [compile_graph, save], ids=["compiling", "saving"])
def test_compiling_or_saving_within_a_step_is_no_stall(torch, work):
    assert not has_stalled(fit_with_pause(torch, lambda: work(5), stall_timeout=0.6))


@pytest.mark.parametrize(
    ("cores", "gpu_s", "stalls"),
    [(1, 0, False), (0, 0, True), (1, 60, True)],
    ids=["compiling", "waiting", "spinning in a collective"],
)
def test_a_long_graph_call_is_a_stall_unless_it_compiles(torch, monkeypatch, cores, gpu_s, stalls):
    def call():
        torch.launch(gpu_s)
        call_graph(60)

    monkeypatch.setattr(time, "process_time", lambda: cores * torch.clock.now())
    assert has_stalled(fit_with_pause(torch, call)) == stalls


def test_a_busy_loop_of_the_users_is_a_stall(torch, monkeypatch):
    monkeypatch.setattr(time, "process_time", torch.clock.now)
    assert has_stalled(fit_with_pause(torch, lambda: time.sleep(60)))


@pytest.mark.parametrize("at", [6, 150], ids=["early", "late"])
def test_a_slow_checkpoint_is_no_stall(torch, at):
    pause = in_phase(torch, "checkpoint", 5)
    assert not has_stalled(fit_with_pause(torch, pause, at, stall_timeout=0.6))


@pytest.mark.parametrize(
    ("kind", "seconds", "stalls"),
    [
        ("callback", 290, False),
        ("callback", 310, True),
        ("checkpoint", 1790, False),
        ("checkpoint", 1840, True),
    ],
)
def test_patience_with_a_slow_phase_has_an_end(torch, kind, seconds, stalls):
    report = fit_with_pause(torch, in_phase(torch, kind, seconds), sample_interval=60)
    assert has_stalled(report) == stalls


def test_the_rest_of_a_step_after_a_long_callback_is_no_stall(torch):
    def pause():
        in_phase(torch, "callback", 60)()
        time.sleep(5)

    assert not has_stalled(fit_with_pause(torch, pause))
