"""What scenarios of every bed share. It imports no framework."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from utilcallbacks.records.ops import Trace
from utilcallbacks.records.reader import read_entries

ROOT = Path(__file__).parents[2]
CORE_METRICS = {
    "gpu/util_pct",
    "gpu/idle_pct",
    "gpu/mem_peak_mib",
    "gpu/mem_reserved_mib",
    "gpu/mem_device_mib",
    "gpu/weights_on_gpu_pct",
    "gpu/ops_on_gpu_pct",
    "gpu/step_ms",
    "gpu/input_wait_pct",
    "host/ram_mib",
}
# Any run has this key too, if an earlier test has left the peak counter above its own peak.
PEAK_MARK = "gpu/mem_peak_is_lower_bound"
# A busy machine can make any fit slow in these ways.
TIMED_CODES = {
    "host-code",
    "input-bound",
    "epoch-start-stall",
    "loop-overhead",
    "small-steps",
    "straggler",
    "communication-bound",
}


def name(finding):
    return f"{finding.code}/{finding.cause}" if finding.cause else finding.code


def warnings(report):
    """The warnings in order, as "code/cause"."""
    return [name(finding) for finding in report.findings if finding.severity == "warning"]


def untimed(report):
    """The findings that do not rest on measured time, so are the same on a busy machine.

    A `host-sync` has a cost only if the fit took long enough for its time to be judged.
    """
    return [
        finding
        for finding in report.findings
        if finding.code not in TIMED_CODES
        if finding.code != "host-sync" or finding.cost is None
    ]


def untimed_warnings(report):
    """`warnings`, less those that rest on measured time."""
    return [name(finding) for finding in untimed(report) if finding.severity == "warning"]


def find(report, wanted):
    """The one finding with this "code" or "code/cause"."""
    found = [finding for finding in report.findings if wanted in (finding.code, name(finding))]
    assert len(found) == 1, str(report)
    return found[0]


def whole(report):
    """The report, having checked that no part of the monitor failed."""
    assert not [f.message for f in report.findings if f.code == "monitor-degraded"]
    return report


def last_trace(folder):
    """The last trace of a training step in the one record under `folder`."""
    (record,) = folder.rglob("*.jsonl")
    traces = [entry for _, entry in read_entries(record) if isinstance(entry, Trace)]
    return [trace for trace in traces if trace.mode == "train"][-1]


def spin(seconds):
    """Compute in Python for this long."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def wait_until(condition, timeout=30):
    """Return once `condition()` is true. The time-out only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout} s in vain"
        time.sleep(0.002)


def run_script(folder, source, timeout=120, **variables):
    """Run `source` as a script in a process of its own, which can import `tests`."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def in_a_fork(function):
    """What `function` returns in a forked child, which must not hang."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    try:
        assert ours.poll(20), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def ours_on(*owners):
    """The names of these objects' attributes that are the monitor's."""
    return [
        attribute
        for owner in owners
        for attribute, value in vars(owner).items()
        if type(value).__module__.startswith("utilcallbacks")
    ]


def spy(base, calls, *names):
    """A subclass that counts in `calls` its `__getattr__` and these methods and properties."""

    def counted(attribute):
        def method(self, *args, **kwargs):
            asked = args if attribute == "__getattr__" else ()
            calls[(base.__name__, attribute, *asked)] += 1
            if attribute == "__getattr__" and not hasattr(base, attribute):
                raise AttributeError(*args)
            if attribute == "__bool__":
                return True
            found = getattr(super(subclass, self), attribute)
            return found if is_property else found(*args, **kwargs)

        is_property = isinstance(getattr(base, attribute, None), property)
        return property(method) if is_property else method

    every = ("__getattr__", "__bool__", "__repr__", *names)
    subclass = type(base.__name__, (base,), {attribute: counted(attribute) for attribute in every})
    return subclass
