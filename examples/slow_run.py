"""A run that is slow for a common reason: it scores every training batch with scikit-learn.

Run it, read the warning, then run it with --fixed, which computes the same score on the GPU.
"""

import argparse
import time

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import classification_report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from utilcallbacks.lightning import GPUMonitor


def f1_with_sklearn(labels: torch.Tensor, guesses: torch.Tensor) -> float:
    truth = labels.cpu().numpy()
    guessed = guesses.cpu().numpy()
    report = classification_report(truth, guessed, output_dict=True, zero_division=0)
    return report["weighted avg"]["f1-score"]


def f1_with_tensors(labels: torch.Tensor, guesses: torch.Tensor) -> torch.Tensor:
    same = labels[:, None] == labels
    guessed = labels[:, None] == guesses
    return (2 * (same & guessed).sum(1) / (same.sum(1) + guessed.sum(1))).mean()


class Classifier(L.LightningModule):
    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.f1 = f1_with_tensors if fixed else f1_with_sklearn
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        images, labels = batch
        logits = self.layers(images)
        self.log("f1", self.f1(labels, logits.argmax(1)))
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="score batches on the GPU")
    fixed = parser.parse_args().fixed

    L.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    trainer = L.Trainer(
        max_epochs=3,
        callbacks=[GPUMonitor()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    started = time.perf_counter()
    trainer.fit(Classifier(fixed), DataLoader(digits, 16, shuffle=True, drop_last=True))
    seconds = time.perf_counter() - started
    f1 = trainer.callback_metrics["f1"]
    print(f"trained in {seconds:.1f} s; F1 of the last batch: {f1:.3f}")


if __name__ == "__main__":
    main()
