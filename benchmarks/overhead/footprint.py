"""Import time, and the memory that the monitor adds to a small fit."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from .pairs import Row

MB = 1e6
# It prints the seconds of the import, and the resident bytes after the fit.
SCRIPT = """
import gc, time, {framework}
gc.collect()  # or the one that the framework has made due may fall in the timed part
started = time.perf_counter()
callbacks = []
if {monitored}:
    from utilcallbacks.{framework} import GPUMonitor
    callbacks.append(GPUMonitor())
import_s = time.perf_counter() - started
{fit}
import psutil
print(import_s, psutil.Process().memory_info().rss)
"""
FITS = {
    "lightning": """
import tools.small_fit, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 4)
    def training_step(self, batch, index):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
tools.small_fit.trainer(callbacks, epochs=3).fit(Net(), tools.small_fit.loader(300))
""",
    "keras": """
import tools.device, numpy
model = keras.Sequential([keras.layers.Dense(4)])
model.compile("sgd", "mse")
model.fit(numpy.zeros((100, 4)), numpy.zeros((100, 4)), 1, 3, 0, callbacks=callbacks)
""",
}


def rows(device: str, rounds: int) -> Iterator[Row]:
    """For each framework, `rounds` new interpreters with the monitor, and one without."""
    for framework in FITS:
        _, without = _run(framework, device, monitored=False)
        runs = [_run(framework, device, monitored=True) for _ in range(rounds)]
        import_s, resident = map(statistics.median, zip(*runs, strict=True))
        yield (
            f"Import after {framework.title()}, and memory added to a fit",
            f"{1e3 * import_s:.0f} ms, {(resident - without) / MB:.1f} MB",
        )


def _run(framework: str, device: str, monitored: bool) -> list[float]:
    source = SCRIPT.format(framework=framework, monitored=monitored, fit=FITS[framework])
    environment = os.environ | {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": device}
    done = subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"The {framework} fit failed:\n{done.stderr}")
    return [float(number) for number in done.stdout.split()[-2:]]
