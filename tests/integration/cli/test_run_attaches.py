"""`run` on unchanged Lightning and Keras scripts: one monitor for each fit."""

import sys
from collections import Counter
from importlib.util import find_spec

import pytest

import utilcallbacks
from tests.integration.cli.commands import CLI, NO_GC, cli, environment, write
from utilcallbacks.records.reader import read_start

NEEDS_TF_KERAS = pytest.mark.skipif(not find_spec("tf_keras"), reason="tf_keras is not installed")

LIGHTNING = """
import os
import sys

import pytorch_lightning
import torch

class Steps:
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
        count = names.count('GPUMonitor')
        sys.stdout.write(f"processes={self.trainer.world_size} monitors={count}\\n")

class RankNet(Steps, pytorch_lightning.LightningModule):
    pass

OPTIONS = dict(
    accelerator="cpu",
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)

def lone_fits():
    import lightning

    class Net(Steps, lightning.LightningModule):
        pass

    first = lightning.Trainer(**OPTIONS)
    first.fit(Net())
    print("left:", [type(callback).__name__ for callback in first.callbacks])
    assert not first.callback_metrics
    first.fit_loop.max_epochs = 2
    first.fit(Net())

    from utilcallbacks.lightning import GPUMonitor
    lightning.Trainer(callbacks=GPUMonitor(), **OPTIONS).fit(Net())
    Net.configure_callbacks = lambda self: GPUMonitor(output_dir="own")
    lightning.Trainer(**OPTIONS).fit(Net())

if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:  # ddp starts this script again for the second rank
        lone_fits()
    pytorch_lightning.Trainer(strategy=os.environ["STRATEGY"], devices=2, **OPTIONS).fit(RankNet())
"""

KERAS = """
import os
import sys

if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # as if not installed, or Keras spends seconds importing it

import numpy as np
import {package} as keras

class Count(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        print("callback ran")

x = np.ones((8, 2), "float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
history = model.fit(x, x[:, 0], verbose=0).history
assert list(history) == ["loss"], history
model.evaluate(x, x[:, 0], verbose=0)
for _ in range(100):
    model.predict(x, 4, 0, None, [])
mine = [Count()]
model.fit(x, x[:, 0], 4, 1, 0, mine)
assert len(mine) == 1
model.fit(x, x[:, 0], verbose=0, callbacks=Count(), validation_data=(x, x[:, 0]))
model.fit(x, x[:, 0], callbacks=keras.callbacks.CallbackList(mine, model=model))

from utilcallbacks.keras import GPUMonitor
model.fit(x, x[:, 0], verbose=0, callbacks=(GPUMonitor(), Count()))
"""


def run(tmp_path, source, *before, **variables):
    """Run a script under `run`, and return the finished process and the records in `out/`."""
    script = write(tmp_path / "train.py", NO_GC + source)
    env = environment(CUDA_VISIBLE_DEVICES="", **variables)
    done = cli(
        "run", "--output-dir", "out", "--", *before, sys.executable, script, env=env, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "Placement was not seen" not in done.stderr and "degraded" not in done.stderr
    return done, list((tmp_path / "out").glob("*.jsonl"))


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_each_lightning_fit_and_rank_has_one_monitor_also_under_a_nested_run(strategy, tmp_path):
    """Four lone fits in one namespace, then a job of two ranks in the other."""
    done, records = run(tmp_path, LIGHTNING, *CLI, "run", "--", STRATEGY=strategy)
    assert done.stdout.count("processes=1 monitors=1") == 4
    assert done.stdout.count("processes=2 monitors=1") == 2
    assert done.stderr.count("verdict: ran on the CPU") == 4
    assert done.stderr.count("verdict: ") == 5
    assert "left: ['ModelCheckpoint']" in done.stdout
    assert sorted(read_start(record).world_size for record in records) == [1, 1, 1, 2, 2]
    assert utilcallbacks.load(tmp_path / "own").outcome == "finished"


@pytest.mark.parametrize(
    ("package", "backend"),
    [
        ("keras", "jax"),
        pytest.param("keras", "torch", marks=pytest.mark.slow),
        pytest.param("tensorflow.keras", "tensorflow", marks=pytest.mark.slow),
        pytest.param("tf_keras", "tensorflow", marks=[pytest.mark.slow, NEEDS_TF_KERAS]),
    ],
)
def test_each_keras_fit_has_one_monitor(package, backend, tmp_path):
    done, records = run(tmp_path, KERAS.format(package=package), KERAS_BACKEND=backend)
    assert done.stderr.count("verdict: ran on the CPU") == 7
    tasks = Counter(read_start(record).task for record in records)
    assert (tasks["fit"], tasks["evaluate"]) == (5, 1)
    assert 10 <= tasks["predict"] < 50  # brief calls in a loop are soon left alone
    assert done.stdout.count("callback ran") == 4


def run_one_fit(tmp_path, *flags):
    source = """
        import sys
        sys.modules["tensorflow"] = None
        import keras, numpy as np

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        print(model.fit(np.ones((8, 2)), np.ones(8), verbose=0).history["gpu/weights_on_gpu_pct"])
    """
    script = write(tmp_path / "train.py", source)
    env = environment(CUDA_VISIBLE_DEVICES="", KERAS_BACKEND="jax")
    return cli("run", *flags, "--", sys.executable, script, env=env)


def test_metrics_and_ignore_reach_the_monitor(tmp_path):
    done = run_one_fit(tmp_path, "--ignore", "stalled,gpu-not-used", "--metrics")
    assert (done.returncode, done.stdout) == (0, "[0.0]\n"), done.stderr
    assert "gpu-not-used" not in done.stderr


def test_fail_on_reaches_the_monitor(tmp_path):
    done = run_one_fit(tmp_path, "--fail-on", "gpu-not-used")
    assert done.returncode == 1
    assert "FindingError: [gpu-not-used]" in done.stderr


@pytest.mark.parametrize("flag", ["--ignore", "--fail-on"])
def test_a_wrong_code_stops_it_before_the_command_starts(flag):
    done = cli("run", flag, "cpu-ops", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{flag} has the unknown code 'cpu-ops'. Did you mean 'cpu-op'?" in done.stderr
