"""A synthetic record of any length: a run with a slow loader and one op on the CPU."""

from collections.abc import Iterator

from utilcallbacks import __version__
from utilcallbacks.records.base import Site
from utilcallbacks.records.entries import AnyEntry
from utilcallbacks.records.events import FORMAT, FORMAT_VERSION, End, Epoch, Start
from utilcallbacks.records.gpus import Gpu, Gpus, GpuUse
from utilcallbacks.records.ops import HostWork, Trace
from utilcallbacks.records.placement import Allocator, Device, Placement
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.records.timing import Moment, PhaseTime, Window
from utilcallbacks.records.units import GIB, MIB

STEPS = 100
BUSY_S = 4.03
INPUT_S = 2.02
EPOCH_S = BUSY_S + INPUT_S
UTIL_PCT = 100 * BUSY_S / EPOCH_S

START = Start(
    format=FORMAT,
    version=FORMAT_VERSION,
    package_version=__version__,
    run_id="synthetic",
    started_at=1.7e9,
    adapter="lightning",
    engine="torch",
)
METRICS = {
    "gpu/util_pct": UTIL_PCT,
    "gpu/step_ms": 1e3 * EPOCH_S / STEPS,
    "gpu/mem_peak_mib": 4096.0,
    "gpu/mem_reserved_mib": 6144.0,
    "gpu/idle_pct": None,
}


def entries(epochs: int) -> Iterator[AnyEntry]:
    """Yield the record's entries, with a window and an epoch line for each epoch."""
    yield START
    yield Gpus((Gpu(Device("cuda:0"), name="Simulated GPU", total_bytes=40 * GIB),))
    yield Placement(gpu_bytes=100 * MIB, cpu_bytes=0, weights=25 * MIB, devices=("cuda:0",))
    yield Pipeline("train", "dataloader", batches=STEPS, batch_size=64, workers=0)
    site = Site("/project/model.py", 41, "forward", "u, s, v = torch.linalg.svd(h.cpu())")
    work = HostWork("cpu-op", "cpu-inputs", op="linalg_svd", site=site, from_gpu=True)
    yield Trace("train", gpu_ops=97, cpu_ops=3, work=(work,), static=True)
    for epoch in range(epochs):
        end_s = (epoch + 1) * EPOCH_S
        yield _window(end_s)
        yield Epoch(epoch, end_s, METRICS)
    yield End(epochs * EPOCH_S, "finished")


def _window(end_s: float) -> Window:
    step = PhaseTime("step", "train", seconds=BUSY_S)
    wait = PhaseTime("input", "train", seconds=INPUT_S, waits=STEPS, wait_s=INPUT_S)
    return Window(
        end_s=end_s,
        seconds=EPOCH_S,
        steps=STEPS,
        timed_steps=STEPS,
        timed_s=EPOCH_S,
        phases=(step, wait),
        measured_s=EPOCH_S,
        busy_s=BUSY_S,
        cards=(GpuUse("cuda:0", measured_s=EPOCH_S, busy_s=BUSY_S, used_bytes=7 * GIB),),
        allocator=Allocator(in_use_bytes=GIB, peak_bytes=4 * GIB, reserved_bytes=6 * GIB),
        peak_bytes=4 * GIB,
        moments=tuple(Moment(at_s, UTIL_PCT, 4096, 7168) for at_s in (end_s - EPOCH_S / 2, end_s)),
    )
