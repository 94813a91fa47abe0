"""Runs Python snippets of the manual: `python -m tests.manual_snippets FILE...`.

A snippet speaks of the reader's own model and data. It gets small ones, for the monitor it imports.
"""

import os
import re
import runpy
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

X, Y = torch.randn(32, 4), torch.randn(32, 1)


class Regression(torch.nn.Linear):
    def forward(self, x, y):
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), y)}


class LightningRegression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.regression = Regression(4, 1)

    def training_step(self, batch):
        return self.regression(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def samples():
    return [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]


def for_lightning():
    return {
        "Trainer": lightning.Trainer,
        "model": LightningRegression(),
        "train_loader": DataLoader(samples(), 8),
    }


def for_keras():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return {"model": model, "x": X.numpy(), "y": Y.numpy()}


def for_transformers():
    args = transformers.TrainingArguments("output", report_to="none")
    return {"model": Regression(4, 1), "args": args, "dataset": samples()}


def for_torch():
    model = Regression(4, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def train_step(batch):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()

    loader = DataLoader(samples(), 8)
    return {
        "model": model,
        "optimizer": optimizer,
        "train_loader": loader,
        "train_step": train_step,
    }


NAMES = {
    "lightning": for_lightning,
    "keras": for_keras,
    "transformers": for_transformers,
    "torch": for_torch,
}

if __name__ == "__main__":
    for path in sys.argv[1:]:
        framework = re.search(r"^from utilcallbacks\.(\w+) import", Path(path).read_text(), re.M)
        print(f"\n== {path}", flush=True)
        runpy.run_path(path, NAMES[framework[1]]() if framework else {})
