"""A steady run's steps are only counted, and yet it is told what it would be told in detail."""

import itertools
import random
import time
from functools import partial

import pytest

from tests.integration.kit import find, warnings
from tests.integration.kit_time import about, blamed, sampled, silent
from tests.virtual.fake_torch import Loader, fake_torch
from utilcallbacks.collectors.step_profile import StepProfile
from utilcallbacks.monitor.options import Options
from utilcallbacks.records.reader import read_entries
from utilcallbacks.records.timing import Window

GPU_S = 0.02
HEALTHY_STEPS = 3000  # a minute


class Steps:
    """Runs `work` in each step, and notes when each began and whether it was a light one."""

    def __init__(self, torch, work):
        self._torch = torch
        self._work = work
        self.seen = []

    def __call__(self):
        self.seen.append((self._torch.clock.elapsed, self._torch.monitor.light_steps().is_on))
        self._work()

    def light_share(self, start, end=float("inf")):
        light = [is_light for at, is_light in self.seen if start <= at < end]
        return sum(light) / len(light)

    def first_detailed_after(self, start):
        """When the first 100 detailed steps in a row began, which are more than a burst has."""
        later = [seen for seen in self.seen if seen[0] > start]
        runs = (list(run) for _, run in itertools.groupby(later, key=lambda seen: seen[1]))
        return next(run[0][0] for run in runs if not run[0][1] and len(run) >= 100)


def synced(torch, gpu_s=GPU_S, host_s=0.0):
    torch.launch(gpu_s)
    torch.gpu.synchronize()
    time.sleep(host_s)


def healthy(torch):
    torch.launch(GPU_S)


def with_host_code(torch):
    torch.launch(GPU_S)
    torch.item()
    time.sleep(0.02)


def with_a_cpu_op(torch):
    torch.launch(GPU_S)
    torch.cpu_op(0.03)


def test_a_steady_run_goes_light_and_a_short_one_does_not(torch):
    steps = Steps(torch, lambda: healthy(torch))
    report = torch.fit(steps, 10_000)
    silent(report)
    assert steps.light_share(0, 20) == 0
    assert 0.99 < steps.light_share(25) < 1  # the rest are the bursts
    assert report.run.steady.steps + report.run.warm_up.steps == 10_000


def test_noise_does_not_end_it(torch):
    noise = random.Random(0)

    def step():
        hiccup_s = 0.15 if noise.random() < 0.002 else 0
        synced(torch, GPU_S * noise.uniform(0.5, 1.5), hiccup_s)

    steps = Steps(torch, step)
    silent(torch.fit(steps, 10_000))
    assert steps.light_share(25) > 0.95


@pytest.mark.parametrize(
    ("work", "train", "expected"),
    [
        (healthy, Loader(1500), []),
        (healthy, Loader(1500, 0.015), []),
        (healthy, Loader(1500, 0.04), ["input-bound/no-workers"]),
        (healthy, Loader(1500, 0.07, workers=2, persistent=True), ["input-bound/too-few-workers"]),
        (with_host_code, Loader(1500), ["host-sync/scalar-read"]),
        (with_a_cpu_op, Loader(1500), ["cpu-op/cpu-inputs"]),
    ],
    ids=["healthy", "hidden input", "slow input", "bursts of input", "host code", "a CPU op"],
)
def test_it_gives_the_results_of_detailed_steps(work, train, expected):
    def fit(light):
        with fake_torch() as torch:
            steps = Steps(torch, lambda: work(torch))
            report = torch.fit(steps, train, epochs=3, validation=50, light=light)
        return report, steps.light_share(25)

    (light, share), (detailed, _) = fit(True), fit(False)
    assert share > 0.9
    assert warnings(light) == warnings(detailed) == expected
    for ours, theirs in zip(light.findings, detailed.findings, strict=True):
        assert (ours.code, ours.line) == (theirs.code, theirs.line)
        assert ours.cost == sampled(theirs.cost)
    for ours, theirs in zip(light.epochs, detailed.epochs, strict=True):
        for key in ("gpu/util_pct", "gpu/idle_pct", "gpu/input_wait_pct"):
            assert ours.metrics[key] == pytest.approx(theirs.metrics[key], abs=1), key
        assert ours.metrics["gpu/step_ms"] == pytest.approx(theirs.metrics["gpu/step_ms"], rel=0.01)
    assert light.time.host == pytest.approx(detailed.time.host, abs=0.01)
    assert light.time.gpu_wait == pytest.approx(detailed.time.gpu_wait, abs=0.02)


@pytest.mark.parametrize(
    ("steps", "pause_s", "validation", "goes_light"),
    [(50, 0.5, None, False), (400, 2, None, True), (50, 0.5, 1, True)],
    ids=["after short epochs", "after longer ones", "after validation"],
)
def test_time_between_epochs_is_not_taken_for_a_part_of_each_step(
    steps, pause_s, validation, goes_light
):
    def split(light):
        with fake_torch() as torch:
            options = {"validation": validation, "after_epoch": partial(time.sleep, pause_s)}
            step = partial(synced, torch)
            return torch.fit(step, steps, epochs=4000 // steps, light=light, **options).time

    light = split(light=True)
    assert (light.light_s > 40) == goes_light
    assert light.host == pytest.approx(split(light=False).host, abs=0.01)


def test_a_driver_that_falls_silent_ends_it(torch):
    def step():
        healthy(torch)
        if torch.step == 1500:
            torch.gpu.utilization_pct = lambda: None
            torch.gpu.utilization_history = lambda max_age_s: ()

    steps = Steps(torch, step)
    torch.fit(steps, 3 * HEALTHY_STEPS)
    assert steps.light_share(25, 30) > 0.9
    assert steps.light_share(90) == 0


@pytest.mark.parametrize(
    ("gpu_s", "host_s", "within_s"),
    [(0.02, 0.02, 1.6), (0.01, 0, 1.6), (0.008, 0.012, 3), (0.02, 0.003, 45)],
    ids=["slower", "faster", "as fast but less busy", "a little slower"],
)
def test_a_change_brings_the_detail_back_until_the_run_is_steady(torch, gpu_s, host_s, within_s):
    def step():
        is_late = torch.clock.elapsed > 55
        synced(torch, gpu_s if is_late else GPU_S, host_s if is_late else 0)

    steps = Steps(torch, step)
    torch.fit(steps, 14_000)
    assert 55 < steps.first_detailed_after(25) < 55 + within_s
    assert steps.light_share(130) > 0.98


@pytest.mark.parametrize(
    ("fault", "expected", "source", "cost"),
    [
        (with_host_code, "host-sync/scalar-read", "torch.item()", 0.5),
        (with_a_cpu_op, "cpu-op/cpu-inputs", "torch.cpu_op(0.03)", 0.6),
    ],
)
def test_a_late_fault_is_found(torch, fault, expected, source, cost):
    def fit(torch, light):
        def step():
            (healthy if torch.step < HEALTHY_STEPS else fault)(torch)

        return blamed(torch.fit(step, 2 * HEALTHY_STEPS, light=light), expected)

    finding = fit(torch, light=True)
    with fake_torch() as twin:
        assert finding.cost == sampled(fit(twin, light=False).cost)
    assert finding.source == source
    assert cost / 2 < finding.cost < cost + 0.05


class LateLoader(Loader):
    """Its batches take `batch_s` only after the first minute."""

    def fetch_all(self, clock):
        for _ in range(self.batches):
            yield time.sleep(self.batch_s if clock.elapsed > 60 else 0)


def test_a_loader_that_turns_slow_is_found_and_shows_in_its_epochs(torch):
    report = torch.fit(lambda: healthy(torch), LateLoader(HEALTHY_STEPS, 0.04), epochs=2)
    blamed(report, "input-bound/no-workers")
    shares = [epoch.metrics["gpu/input_wait_pct"] / 100 for epoch in report.epochs]
    assert shares == [about(0), about(1)]


def test_a_burst_notices_what_moves_neither_step_time_nor_utilization(torch):
    report = torch.fit(lambda: healthy(torch), LateLoader(HEALTHY_STEPS, 0.01), epochs=3)
    silent(report)
    assert report.epochs[2].metrics["gpu/input_wait_pct"] / 100 == about(0.5)


@pytest.mark.parametrize("seconds_left", [0.1, 0.7, 1.3, 1.9])
def test_an_epochs_utilization_is_as_accurate(seconds_left):
    """The GPU's share of each step falls just before an epoch ends."""

    def error(light):
        busy_s = []

        def step():
            gpu_s = 0.004 if torch.step % 400 >= 400 - seconds_left / GPU_S else GPU_S
            synced(torch, gpu_s if torch.epoch == 5 else GPU_S, 0)
            time.sleep(GPU_S - gpu_s if torch.epoch == 5 else 0)

        with fake_torch() as torch:
            note = lambda: busy_s.append(torch.gpu.busy_s)  # noqa: E731
            report = torch.fit(step, 400, epochs=6, after_epoch=note, light=light)
        return abs(report.epochs[5].metrics["gpu/util_pct"] - 100 * (busy_s[5] - busy_s[4]) / 8)

    assert error(light=True) <= error(light=False) + 0.25


def count_calls(owner, name):
    calls = []
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: calls.append(time.time()) or original(*args))
    return calls


def gaps_s(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_the_driver_is_then_read_seldom(torch):
    polls = count_calls(torch.gpu, "utilization_pct")
    torch.fit(lambda: synced(torch, host_s=GPU_S), 1200)
    assert gaps_s(polls)[-8:-1] == pytest.approx([2] * 7, abs=0.05)


def test_a_driver_with_no_history_is_still_polled(torch):
    torch.gpu.utilization_history = lambda max_age_s: ()
    polls = count_calls(torch.gpu, "utilization_pct")
    steps = Steps(torch, lambda: synced(torch, host_s=GPU_S))
    report = torch.fit(steps, 1200)
    assert steps.light_share(25) > 0.98
    assert max(gaps_s(polls)) == pytest.approx(Options().sample_interval)
    assert report.epochs[0].metrics["gpu/util_pct"] == pytest.approx(50, abs=1)


@pytest.mark.parametrize(("at", "idle_s"), [(2200, 1), (2230, 1), (2260, 1), (2230, 5)])
def test_a_history_that_leaves_idle_time_out_still_gives_the_utilization(torch, at, idle_s):
    whole = torch.gpu.utilization_history
    torch.gpu.utilization_history = lambda age_s: [(at, pct) for at, pct in whole(age_s) if pct]
    report = torch.fit(lambda: synced(torch, host_s=idle_s * (torch.step == at)), 500, epochs=5)
    assert report.epochs[4].metrics["gpu/util_pct"] == pytest.approx(1000 / (10 + idle_s), abs=1)


def test_with_no_utilization_from_a_driver_every_step_stays_detailed(torch):
    torch.gpu.utilization_pct = lambda: None
    torch.gpu.utilization_history = lambda max_age_s: ()
    steps = Steps(torch, lambda: healthy(torch))
    torch.fit(steps, HEALTHY_STEPS)
    assert steps.light_share(0) == 0


def draw_samples(seconds):
    time.sleep(seconds)


def with_a_callback(torch, seconds_at):
    """A step with a callback, which is timed as an integration would time it."""
    phases = []

    def step():
        healthy(torch)
        phases[:] = phases or [torch.monitor.step_phase("callback", "Sampler", draw_samples)]
        if torch.monitor.light_steps().is_on:
            draw_samples(seconds_at(torch.step))
        else:
            phases[0].around(draw_samples, seconds_at(torch.step))

    return step


def test_pauses_that_begin_late_and_recur_are_all_put_in_their_callback(torch):
    step = with_a_callback(torch, lambda step: 10 if step > 2000 and step % 1000 == 0 else 0)
    report = torch.fit(step, 8500)
    finding = blamed(report, "loop-overhead/callback")
    assert finding.cost == about(6 * 9.7 / report.run.steady.seconds)
    assert report.time.host["callbacks"] == about(60 / report.run.steady.seconds)


def test_a_long_callback_is_no_stall_but_a_long_step_is(torch):
    in_callback = with_a_callback(torch, lambda step: 60 if step == 2000 else 0)
    assert "stalled" not in warnings(torch.fit(in_callback, 2010))
    report = torch.fit(lambda: synced(torch, host_s=60 if torch.step == 2000 else 0), 2010)
    assert find(report, "stalled").source == "time.sleep(host_s)"
    assert report.run.stalls[0].phase == "step"
    assert report.run.stalls[0].util_pct == 0


def test_a_hang_in_the_loader_is_put_there(torch):
    class Hanging(Loader):
        def fetch_all(self, clock):
            for index in range(self.batches):
                yield time.sleep(60 if index == 2000 else 0)

    report = torch.fit(lambda: healthy(torch), Hanging(2010))
    assert [stall.phase for stall in report.run.stalls] == ["input"]
    assert report.time.host["input"] == about(0.6)


def test_a_late_compile_is_set_apart(torch):
    def step():
        if torch.step == 2000:
            torch.compile("torch-compile", 3)
        synced(torch)

    report = torch.fit(step, HEALTHY_STEPS)
    silent(report)
    assert report.time.compile_s == pytest.approx(3, abs=0.01)
    assert report.epochs[0].metrics["gpu/step_ms"] == pytest.approx(20, abs=0.1)


def test_a_pause_in_the_profile_is_not_multiplied(torch):
    report = torch.fit(with_a_callback(torch, lambda step: 0.35 if step == 900 else 0), 10_000)
    assert report.time.host["callbacks"] * report.time.steady_s == pytest.approx(0.35, abs=0.05)


def test_the_record_says_which_time_was_extrapolated(torch, tmp_path):
    report = torch.fit(lambda: with_host_code(torch), 2500, output_dir=tmp_path)
    windows = [entry for _, entry in read_entries(report.path) if isinstance(entry, Window)]
    assert sum(window.light_s for window in windows) == pytest.approx(100 - 21, abs=2)
    for window in windows:
        assert sum(phase.seconds for phase in window.phases) == about(window.seconds)


@pytest.mark.parametrize("method", ["add", "end_burst", "seconds_for", "stand_in"])
def test_if_it_fails_the_run_goes_on_in_detail(torch, monkeypatch, method):
    monkeypatch.setattr(StepProfile, method, lambda *_: 1 / 0)
    monkeypatch.setattr("tests.virtual.fake_torch.whole", lambda report: report)
    steps = Steps(torch, lambda: healthy(torch))
    report = torch.fit(steps, HEALTHY_STEPS)
    assert "light mode" in find(report, "monitor-degraded").message
    assert steps.light_share(55) == 0
    assert report.run.steady.steps + report.run.warm_up.steps == HEALTHY_STEPS


@pytest.mark.parametrize(("trace_s", "last_traced"), [(0, 9), (0.5, 1)])
def test_a_settled_run_traces_only_as_often_as_it_can_afford(torch, trace_s, last_traced):
    def step():
        is_traced = torch.traced[-1:] == [("train", torch.epoch, torch.step)]
        synced(torch, host_s=trace_s * is_traced)

    torch.fit(step, 600, epochs=10)
    assert max(epoch for _, epoch, _ in torch.traced) == last_traced


def test_after_a_small_change_the_next_epoch_is_traced_whatever_it_costs(torch):
    def step():
        is_traced = torch.traced[-1:] == [("train", torch.epoch, torch.step)]
        synced(torch, host_s=0.5 * is_traced)
        if torch.epoch >= 4:
            torch.cpu_op(0.004)

    assert "cpu-op/cpu-inputs" in warnings(torch.fit(step, 600, epochs=10))


class SlowAt(Loader):
    """The batches for which `is_slow(index)` take `batch_s`, and the rest no time."""

    def __init__(self, batches, batch_s, is_slow):
        super().__init__(batches, batch_s)
        self.is_slow = is_slow

    def fetch_all(self, clock):
        for index in range(self.batches):
            yield time.sleep(self.batch_s * self.is_slow(index))


@pytest.mark.parametrize(
    "loader",
    [
        SlowAt(1500, 0.4, lambda index: index in (155, 165, 175)),
        SlowAt(1500, 0.118, lambda index: 145 <= index < 195),
    ],
    ids=["three slow batches", "a slow spell"],
)
def test_a_hiccup_while_the_profile_is_made_does_not_stand_for_the_run(torch, loader):
    report = torch.fit(lambda: torch.launch(0.1) or time.sleep(0.1), loader)
    assert report.time.light_s > 80
    assert report.epochs[0].metrics["gpu/input_wait_pct"] < 10
    assert "input-bound" not in {finding.code for finding in report.findings}


def test_short_pauses_that_recur_are_not_put_on_another_line():
    def findings(light):
        def step():
            torch.launch(0.12)
            torch.item()
            time.sleep(0.008)

        with fake_torch() as torch:
            loader = SlowAt(1500, 0.35, lambda index: index > 300 and index % 15 == 0)
            report = torch.fit(step, loader, light=light)
        return {f.code: (f.severity, pytest.approx(f.cost, abs=0.03)) for f in report.findings}

    found = findings(light=True)
    assert found["input-bound"][0] == "warning"
    assert found == {code: (how, cost.expected) for code, (how, cost) in findings(False).items()}


def test_a_cost_that_moves_to_another_line_is_followed(torch):
    def step():
        torch.launch(GPU_S)
        torch.item()
        if torch.step < 1500:
            time.sleep(0.01)
        else:
            time.sleep(0.010)

    (finding,) = torch.fit(step, 15_000).findings
    assert f":{step.__code__.co_firstlineno + 6}" in finding.message


def test_a_late_leak_is_logged_about_as_soon(caplog):
    def logged_at(light):
        def step():
            healthy(torch)
            torch.engine.in_use_bytes += (torch.step > 2000) << 20
            if not seen and "memory-growth" in caplog.text:
                seen.append(torch.clock.elapsed)

        seen = []
        caplog.clear()
        with fake_torch() as torch:
            torch.fit(step, 1000, epochs=14, light=light)
        return seen[0]

    assert logged_at(light=True) <= logged_at(light=False) + 21  # an epoch


@pytest.mark.parametrize("at", [800, 2000], ids=["in a burst", "in light mode"])
def test_once_ruled_out_steps_are_routine_again(torch, at):
    def step():
        healthy(torch)
        routine.append(bool(torch.monitor._steps.routine))

    def batches(clock):
        for index in range(HEALTHY_STEPS):
            yield torch.monitor.rule_out_light_mode() if index == at else None

    routine = []
    loader = Loader(HEALTHY_STEPS)
    loader.fetch_all = batches
    torch.fit(step, loader)
    assert sum(routine[-500:]) > 400
