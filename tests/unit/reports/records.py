"""Records made from the entry types, for tests that need no training run."""

from pathlib import Path

import msgspec

from utilcallbacks import __version__
from utilcallbacks.records.base import Site
from utilcallbacks.records.events import FORMAT, FORMAT_VERSION, End, Epoch, Start
from utilcallbacks.records.gpus import Gpu, Gpus, GpuUse
from utilcallbacks.records.ops import HostWork, Trace
from utilcallbacks.records.placement import Allocator, Device, LayerBytes, Placement
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.records.timing import Moment, PhaseTime, Window
from utilcallbacks.records.units import GIB, MIB

SVD = Site("/home/zoë/model.py", 41, "forward", "u, s, v = torch.linalg.svd(h.cpu())")


def start(**fields):
    given = {"run_id": "a1", "started_at": 1.7e9, "adapter": "lightning", "engine": "torch"}
    return Start(FORMAT, FORMAT_VERSION, __version__, **(given | {"cores": 8} | fields))


def fit(
    *,
    epochs=3,
    step_ms=20.0,
    input_ms=0.0,
    checkpoint_s=0.0,
    steps=100,
    batch_size=64,
    cpu_op=None,
    layer="head",
    card="NVIDIA A100",
    outcome="finished",
    **start_fields,
):
    """Yield a run's entries. Its GPU is busy in each step, and idle while the batch is fetched."""
    yield start(**start_fields)
    yield Gpus((Gpu(Device("cuda:0"), 0, card, 40 * GIB, listed=True),))
    layers = (LayerBytes("body", 90 * MIB, 0), LayerBytes(layer, 10 * MIB, 0))
    yield Placement(100 * MIB, 0, 26_214_400, devices=("cuda:0",), layers=layers)
    yield Pipeline("train", "dataloader", steps, batch_size, workers=0)
    work = (HostWork("cpu-op", "cpu-inputs", "linalg_svd", cpu_op, layer=layer, from_gpu=True),)
    yield Trace("train", 97, 3 if cpu_op else 0, work if cpu_op else (), static=True)
    busy = steps * step_ms / 1e3
    waited = steps * input_ms / 1e3
    seconds = busy + waited + checkpoint_s
    util = 100 * busy / seconds
    phases = (
        PhaseTime("step", "train", seconds=busy),
        PhaseTime(
            "input",
            "train",
            seconds=waited,
            waits=steps,
            wait_s=waited,
            longest_wait_s=input_ms / 1e3,
        ),
        PhaseTime(
            "checkpoint",
            "train",
            name="Saver",
            seconds=checkpoint_s,
            waits=1,
            wait_s=checkpoint_s,
            longest_wait_s=checkpoint_s,
        ),
    )
    for epoch in range(epochs):
        end_s = (epoch + 1) * seconds
        yield Window(
            end_s,
            seconds,
            steps=steps,
            timed_steps=steps,
            timed_s=busy + waited,
            phases=tuple(phase for phase in phases if phase.seconds),
            measured_s=seconds,
            busy_s=busy,
            cards=(GpuUse("cuda:0", seconds, busy, 7 * GIB),),
            allocator=Allocator(GIB, 4 * GIB, 6 * GIB),
            peak_bytes=4 * GIB,
            moments=tuple(Moment(end_s - seconds * n / 2, util, 4096, 7168) for n in (1, 0)),
        )
        metrics = {
            "util_pct": util,
            "step_ms": step_ms + input_ms,
            "mem_peak_mib": 4096.0,
            "mem_reserved_mib": 6144.0,
            "idle_pct": None,
        }
        yield Epoch(epoch, end_s, {f"gpu/{name}": value for name, value in metrics.items()})
    if outcome:
        yield End(epochs * seconds, outcome)


def encoded(entries) -> bytes:
    return b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries)


def save(file: Path, content) -> Path:
    """Write a record, from its entries or its bytes."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else encoded(content))
    return file
