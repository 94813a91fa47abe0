"""Import time, resident memory, its growth in a very long run, and a model of many tensors."""

import gc
import os
import statistics
import subprocess
import sys
import time

import psutil

from .pairs import format_added, interleave, print_row, silence_logs

MB = 1e6
IMPORTS = """
import gc, time, {framework}
gc.collect()  # or the one that the framework has made due may fall in the timed part
started = time.perf_counter()
from utilcallbacks.{framework} import GPUMonitor
GPUMonitor()
print(time.perf_counter() - started)
"""
FITS = {
    "lightning": """
import tools.device as device, lightning.pytorch as pl, torch
class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
    def training_step(self, batch, index):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = pl.Trainer(max_epochs=3, callbacks={monitor}, **options, **device.gpu.trainer_kwargs())
trainer.fit(Net(), torch.utils.data.DataLoader(torch.zeros(300, 4)))
""",
    "keras": """
import os, tools.device as device
os.environ["KERAS_TORCH_DEVICE"] = device.DEVICE
import keras, numpy
model = keras.Sequential([keras.layers.Dense(4)])
model.compile("sgd", "mse")
model.fit(numpy.zeros((100, 4)), numpy.zeros((100, 4)), 1, 3, 0, callbacks={monitor})
""",
}
RESIDENT = "import psutil; print(psutil.Process().memory_info().rss)"


def run_and_read(source: str) -> float:
    """Run `source` in a new interpreter, and return the last number that it prints."""
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    done = subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True, check=True
    )
    return float(done.stdout.split()[-1])


def import_and_memory(framework: str) -> None:
    """Measure the time to import the monitor, and the memory that it adds to a fit."""
    imports = [run_and_read(IMPORTS.format(framework=framework)) for _ in range(3)]
    print_row(f"Import after {framework}", f"{1e3 * statistics.median(imports):.0f} ms", "50 ms")
    ours = f"[__import__('utilcallbacks.{framework}').{framework}.GPUMonitor()]"
    without, with_ours = (
        run_and_read(FITS[framework].format(monitor=m) + RESIDENT) for m in ([], ours)
    )
    print_row(f"Memory added to a {framework} fit", f"{(with_ours - without) / MB:.1f} MB", "15 MB")


def memory_growth() -> None:
    """Measure how resident memory changes over a million steps."""
    import torch

    from tools.device import DEVICE
    from utilcallbacks.torch import GPUMonitor

    resident = []
    with GPUMonitor(torch.nn.Linear(4, 4, device=DEVICE)) as monitor:
        for epoch in range(10_000):
            for _ in monitor.epoch(range(100)):
                pass
            if epoch in (999, 9_999):
                gc.collect()
                resident.append(psutil.Process().memory_info().rss)
    grown = f"{(resident[1] - resident[0]) / MB:+.1f} MB"
    print_row("Memory from step 100,000 to 1,000,000, and epoch 1,000 to 10,000", grown, "flat")


def many_tensors() -> None:
    """Measure what the placement checks cost for a model of 10,000 tensors."""
    import torch

    from tools.device import DEVICE
    from utilcallbacks.engines.torch.tensors import ModelTensors
    from utilcallbacks.torch import GPUMonitor

    model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(5000)).to(DEVICE)

    def check() -> float:
        started = time.perf_counter()
        ModelTensors([model], []).placement()
        return time.perf_counter() - started

    def epochs(subject: torch.nn.Module) -> float:
        stamps = []
        with GPUMonitor(subject) as monitor:
            for _ in range(12):
                for _ in monitor.epoch(range(20)):
                    time.sleep(0.01)
                stamps.append(time.perf_counter())
        return stamps[-1] - stamps[2]

    print_row(
        "One placement check of 10,000 tensors", f"{1e3 * min(check() for _ in range(5)):.0f} ms"
    )
    times = interleave(
        {"few": lambda: epochs(model[0]), "many": lambda: epochs(model)}, rounds=5, warm_up=False
    )
    title = "Epochs of 0.2 s with 10,000 tensors against 2, from the fourth"
    print_row(title, format_added(times["few"], times["many"]), "cheap")


if __name__ == "__main__":
    silence_logs()
    if sys.argv[1] == "flat":
        memory_growth()
    elif sys.argv[1] == "tensors":
        many_tensors()
    else:
        import_and_memory(sys.argv[1])
