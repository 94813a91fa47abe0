"""Tracing beside the user's own debuggers and profilers, which go on working."""

import cProfile
import pstats
import sys
import threading
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

from tests.integration.lightning.ops_kit import (
    Head,
    Net,
    fit,
    fit_unwatched,
    is_traced,
    only,
    op_findings,
    ops_on_gpu,
)

pytestmark = pytest.mark.harmless

CPU = [ProfilerActivity.CPU]


def on_cpu(self, h):
    copy = h.cpu()
    squared = copy * copy
    return squared.to(h.device)


def erf_on_cpu(self, h):
    return h.cpu().erf().to(h.device)


class Debugger:
    """Prints each variable at each line of one function, as a line tracer does."""

    def __init__(self, function):
        self.code, self.seen = function.__code__, []

    def __call__(self, frame, event, argument):
        if frame.f_code is not self.code:
            return None
        self.seen.append((event, frame.f_lineno, sorted(frame.f_locals)))
        repr(frame.f_locals.get("squared"))
        return self

    def __enter__(self):
        self.before = sys.gettrace()
        sys.settrace(self)
        return self

    def __exit__(self, *error):
        assert sys.gettrace() is self
        sys.settrace(self.before)


def test_a_debugger_sees_the_same_and_the_line_is_still_named():
    with Debugger(on_cpu) as alone:
        fit_unwatched(Net(Head(on_cpu)))
    with Debugger(on_cpu) as beside:
        found = only(fit(Net(Head(on_cpu))))
    assert beside.seen == alone.seen
    assert (found.op, found.source) == ("mul", "squared = copy * copy")


def test_under_a_debugger_an_operator_among_several_is_named_at_its_download():
    def two_operators(self, h):
        copy = h.cpu()
        squared = copy * copy
        doubled = h + h
        return squared.to(h.device) + doubled

    with Debugger(on_cpu):
        found = only(fit(Net(Head(two_operators))))
    assert (found.code, found.op, found.source) == ("cpu-op", "mul", "copy = h.cpu()")


def test_a_debugger_that_starts_in_a_traced_step_keeps_its_variables():
    def debugs(self, h):
        with Debugger(on_cpu) as debugger:
            result = on_cpu(self, h)
        seen.append(debugger.seen)
        return result

    seen = []
    assert only(fit(Net(Head(debugs)))).code == "cpu-op"
    assert seen == seen[:1] * 10


@pytest.mark.parametrize("starts_in_the_step", [False, True])
def test_cprofile_counts_every_call_and_the_line_is_still_named(starts_in_the_step):
    profiler = cProfile.Profile()
    if starts_in_the_step:
        report = fit(Net(Head(lambda self, h: profiler.runcall(on_cpu, self, h))))
    else:
        report = profiler.runcall(fit, Net(Head(on_cpu)))
    calls = {name: row[0] for (_, _, name), row in pstats.Stats(profiler).stats.items()}
    assert ("on_cpu" in calls, only(report).source) == (True, "squared = copy * copy")
    if sys.version_info < (3, 12):  # later it keeps one stack for all threads, and miscounts
        assert calls["on_cpu"] == 10


def test_with_both_hooks_taken_nothing_is_claimed(tracer, x):
    def theirs(*_):
        pass

    before = sys.gettrace(), sys.getprofile()
    sys.settrace(theirs)
    sys.setprofile(theirs)
    try:
        tracer.begin("train", x)
        on_cpu(None, x)
        trace = tracer.end()
        assert (sys.gettrace(), sys.getprofile()) == (theirs, theirs)
    finally:
        sys.settrace(before[0])
        sys.setprofile(before[1])
    assert (trace.work, trace.on_gpu_pct) == ((), None)
    assert "lost Python's hooks" in trace.unseen


def names(profiler):
    return Counter(event.name for event in profiler.events())


def test_a_profiler_around_the_fit_keeps_its_events():
    with profile(activities=CPU) as alone:
        fit_unwatched(Net(Head(erf_on_cpu)))
    with profile(activities=CPU) as beside:
        report = fit(Net(Head(erf_on_cpu)))
    assert (only(report).op, ops_on_gpu(report)) == ("erf", None)
    assert "while your own profiler ran" in report.verdict.summary
    assert names(beside)["aten::erf"] == names(alone)["aten::erf"] == 10
    assert not [name for name in names(beside) if "utilcallbacks" in name]


def test_under_a_profiler_a_healthy_fit_is_silent():
    with profile(activities=CPU):
        assert op_findings(fit(Net(Head(lambda _, h: h.erf())))) == []


@pytest.mark.parametrize("wait", [0, 2, 3])
def test_a_scheduled_profiler_records_the_same_steps(wait):
    """The traced step comes as it warms up, as it starts to, and while it waits."""

    class Stepping(pl.Callback):
        def __init__(self, profiler):
            self.profiler = profiler

        def on_before_backward(self, *_):
            self.profiler.step()

    def events(train):
        plan = schedule(wait=wait + 1, warmup=2, active=2, repeat=1)
        with profile(activities=CPU, schedule=plan) as profiler:
            train(Net(Head(erf_on_cpu)), callbacks=[Stepping(profiler)])
        return names(profiler)

    assert events(fit) == events(fit_unwatched)


def in_the_step(work, h):
    work()


def in_backward(work, h):
    h.register_hook(lambda _: work())


def on_another_thread(work, h):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize("where", [in_the_step, in_backward, on_another_thread])
def test_a_profiler_that_starts_in_a_traced_step_works(where):
    def work():
        with profile(activities=CPU) as profiler:
            torch.ones(1).erfc()
        counts.append(names(profiler)["aten::erfc"])

    def profiles(self, h):
        self.steps += 1
        if self.steps == 3:
            assert is_traced()
            where(work, h)
        return erf_on_cpu(self, h)

    counts = []
    report = fit(Net(Head(profiles, steps=0)), steps=5, epochs=2)
    work()
    assert (counts, only(report).op) == ([1, 1], "erf")
    assert "while your own profiler or debugger ran" in report.verdict.summary


@pytest.mark.parametrize("name", ["simple", "advanced", "pytorch"])
def test_lightnings_profilers(name, tmp_path):
    report = fit(Net(Head(erf_on_cpu)), epochs=2, profiler=name, default_root_dir=tmp_path)
    assert only(report).op == "erf"
