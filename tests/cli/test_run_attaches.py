"""`run` on unchanged Lightning and Keras scripts: one monitor for each fit."""

import sys

import pytest

import utilcallbacks
from tests.cli.commands import CLI, cli, environment, write

LIGHTNING = """
import sys
import torch
import {namespace} as L

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 2))

    def on_train_start(self):
        names = [type(callback).__name__ for callback in self.trainer.callbacks]
        sys.stdout.write(f"monitors={{names.count('GPUMonitor')}}\\n")

def trainer(**options):
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    return L.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options)

if __name__ == "__main__":
"""

SEVERAL_FITS = """
    first = trainer()
    first.fit(Net())
    print("left:", [type(callback).__name__ for callback in first.callbacks])
    first.fit_loop.max_epochs = 2
    first.fit(Net())

    import pytorch_lightning  # the other namespace has its own Trainer
    assert hasattr(pytorch_lightning.Trainer.fit, "__wrapped__")

    from utilcallbacks.lightning import GPUMonitor
    trainer(callbacks=GPUMonitor()).fit(Net())
    Net.configure_callbacks = lambda self: GPUMonitor(output_dir="own")
    trainer().fit(Net())
"""

KERAS = """
import numpy as np
import {package} as keras

class Count(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        print("callback ran")

x = np.ones((8, 2), "float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
history = model.fit(x, x[:, 0], verbose=0).history
assert history["gpu/weights_on_gpu_pct"] == [0], history
mine = [Count()]
model.fit(x, x[:, 0], 4, 1, 0, mine)
assert len(mine) == 1
model.fit(x, x[:, 0], verbose=0, callbacks=Count())
model.fit(x, x[:, 0], callbacks=keras.callbacks.CallbackList(mine, model=model))

from utilcallbacks.keras import GPUMonitor
model.fit(x, x[:, 0], verbose=0, callbacks=(GPUMonitor(), Count()))
"""


def run(tmp_path, source, *before, **variables):
    script = write(tmp_path / "train.py", source)
    env = environment(CUDA_VISIBLE_DEVICES="", **variables)
    done = cli(
        "run", "--output-dir", "out", "--", *before, sys.executable, script, env=env, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "Placement was not seen" not in done.stderr and "degraded" not in done.stderr
    return done, list((tmp_path / "out").glob("*.jsonl"))


def test_each_lightning_fit_has_one_monitor_also_under_a_nested_run(tmp_path):
    source = LIGHTNING.format(namespace="lightning") + SEVERAL_FITS
    done, records = run(tmp_path, source, *CLI, "run", "--")
    assert done.stdout.count("monitors=1") == done.stderr.count("verdict: ran on the CPU") == 4
    assert "left: ['ModelCheckpoint']" in done.stdout
    assert len(records) == 3 and utilcallbacks.load(tmp_path / "own").outcome == "finished"


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_child_ranks_have_one_monitor_each(strategy, tmp_path):
    fit = f"    trainer(strategy={strategy!r}, devices=2).fit(Net())"
    done, records = run(tmp_path, LIGHTNING.format(namespace="pytorch_lightning") + fit)
    assert done.stdout.count("monitors=1") == len(records) == 2


@pytest.mark.parametrize(
    ("package", "backend"),
    [
        ("keras", "jax"),
        pytest.param("keras", "torch", marks=pytest.mark.slow),
        pytest.param("tensorflow.keras", "tensorflow", marks=pytest.mark.slow),
        pytest.param("tf_keras", "tensorflow", marks=pytest.mark.slow),
    ],
)
def test_each_keras_fit_has_one_monitor(package, backend, tmp_path):
    if package == "tf_keras" and cli(start=[sys.executable, "-c", "import tf_keras"]).returncode:
        pytest.skip("tf_keras is not installed")
    done, records = run(tmp_path, KERAS.format(package=package), KERAS_BACKEND=backend)
    assert done.stderr.count("verdict: ran on the CPU") == len(records) == 5
    assert done.stdout.count("callback ran") == 4
