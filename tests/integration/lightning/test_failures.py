"""Whatever fails in the monitor or around it, training goes on."""

import contextlib
import errno
import functools
import inspect
import io
import logging
import os
import sys
import threading

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.kit import find
from tests.integration.kit_lightning import Net, loader, trainer
from utilcallbacks.lightning import GPUMonitor
from utilcallbacks.records.writer import RecordWriter
from utilcallbacks.rules import codes

# Any function of these modules may raise, except the `CARRIERS`.
SWEPT = tuple(
    f"utilcallbacks.{prefix}"
    for prefix in (
        "analysis.idle_time",
        "analysis.ignoring",
        "analysis.input_waits",
        "analysis.job",
        "analysis.op_",
        "analysis.samples",
        "analysis.time_split",
        "collectors.stack_places",
        "engines.",
        "hardware.",
        "outputs.",
        "records.writer",
        "rules.",
        "runtime.",
    )
)
# These carry the user's own calls, take the monitor out of their way, stop its threads, or are the
# guard itself.
CARRIERS = (
    "utilcallbacks.runtime.flag.",
    "utilcallbacks.runtime.guard.",
    "utilcallbacks.runtime.interrupts.",
    "utilcallbacks.runtime.patches.",
    "Hooks.",
    "TraceSession.",
    "Profiler.",
    "is_enabled",
    "outwards",
    "GpuSampler.stop",
    "TorchTracer._stop",
    "TorchTracer.close",
)
ENTRIES = (
    "TorchEngine.placement",
    "TorchEngine.devices",
    "TorchEngine.allocator",
    "TorchEngine.stream",
    "TorchEngine.tracer",
    "TorchEngine.settings",
    "TorchEngine.pipeline",
    "TorchEngine.compiled",
    "TorchTracer.begin",
    "TorchTracer.end",
    "EventBuilder._record",
    "Calls.enter",
    "OpReader.read",
    "_Stream.record_event",
    "_Stream.elapsed_s",
    "GpuReader.read",
    "machine.survey",
    "diagnose",
    "rules.memory_growth.check",
    "rules.cpu_op.check",
    "verdict",
    "core_metrics",
    "RecordWriter.write",
    "first_line",
    "policy.is_settled",
    "policy.fails",
    "GpuSampler.watch",
    "StepTimer.add",
    "MemoryCollector.take",
    "StackCollector.take",
    "GpuAggregator.window",
    "OpCollector.begin",
    "PlacementCollector.read",
)


def train(monitor, **options):
    net = Net(0, lambda module, loss: module.body.weight.detach().cpu().exp())
    trainer([monitor], 2, limit_val_batches=2, **options).fit(net, loader(5, 0.003), loader(2))
    assert net.global_step == 10
    assert not torch.autograd._profiler_enabled()
    return monitor.report


@functools.cache
def functions():
    """Each function and method of the modules that the first fit imports."""
    train(GPUMonitor(verbose=False, ignore=codes()))
    found = {}
    for module in [
        module for name, module in sys.modules.items() if name.startswith("utilcallbacks.")
    ]:
        own = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
        members = [m for value in own if inspect.isclass(value) for m in vars(value).values()]
        found |= {f.__code__: f for f in own + members if inspect.isfunction(f)}
    return [
        f for f in found.values() if not f.__closure__ and f.__code__.co_filename.endswith("py")
    ]


def full_name(function):
    return f"{function.__module__}.{function.__qualname__}"


@contextlib.contextmanager
def broken(function):
    def raises(*args, **kwargs):
        raise RuntimeError("injected")

    code, function.__code__ = function.__code__, raises.__code__
    try:
        yield
    finally:
        function.__code__ = code


@pytest.mark.parametrize("name", ENTRIES)
def test_a_part_that_raises_is_turned_off_with_one_line(name, tmp_path, caplog):
    (function,) = (function for function in functions() if full_name(function).endswith(f".{name}"))
    with broken(function):
        report = train(GPUMonitor(output_dir=tmp_path))
    assert "injected" in find(report, "monitor-degraded").message
    assert caplog.text.count("[monitor-degraded]") == 1


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_any_function_that_a_fit_calls_may_raise(part, tmp_path):
    called = set()

    def note(frame, event, argument):
        called.add(frame.f_code)

    for set_profile in (sys.setprofile, threading.setprofile):
        set_profile(note)
    try:
        train(GPUMonitor(output_dir=tmp_path, metrics="all"))
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    used = [f for f in functions() if f.__code__ in called and f.__module__.startswith(SWEPT)]
    used = [f for f in used if not f.__qualname__.startswith(CARRIERS)]
    used = [f for f in used if not full_name(f).startswith(CARRIERS)]
    assert len(used) > 150
    harmful = {}
    for function in used[part::4]:
        monitor = GPUMonitor(output_dir=tmp_path, metrics="all")
        with broken(function):
            try:
                train(monitor)
            except Exception as error:
                harmful[full_name(function)] = repr(error)[:60]
    assert not harmful, "\n".join(harmful)


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    report = train(GPUMonitor(output_dir=tmp_path / "file" / "records"))
    assert "the record" in find(report, "monitor-degraded").message
    assert len(report.epochs) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_disk_that_fills_up(tmp_path, monkeypatch):
    construct = RecordWriter.__init__

    def onto_a_full_disk(writer, *args):
        construct(writer, *args)
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), writer._file.fileno())

    monkeypatch.setattr(RecordWriter, "__init__", onto_a_full_disk)
    report = train(GPUMonitor(output_dir=tmp_path))
    assert os.strerror(errno.ENOSPC) in find(report, "monitor-degraded").message
    assert len(report.epochs) == 2


def test_closed_output_streams(monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(logging.getLogger("utilcallbacks"), "propagate", False)
    with contextlib.redirect_stdout(closed), contextlib.redirect_stderr(closed):
        report = train(GPUMonitor())
    assert "the log" in find(report, "monitor-degraded").message


def test_a_logger_that_raises_does_not_cost_the_others_their_metrics(caplog):
    class Kept(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            rows.extend([metrics] if "gpu/step_ms" in metrics else [])

    class Refusing(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            if "gpu/step_ms" in metrics:
                raise ConnectionError("down")

    rows = []
    report = train(GPUMonitor(), logger=[Refusing(), Kept()])
    assert "Refusing" in find(report, "monitor-degraded").message
    assert (caplog.text.count("[monitor-degraded]"), len(rows)) == (1, 2)
