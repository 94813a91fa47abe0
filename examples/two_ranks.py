"""Train on two GPUs, one of which reads its data from a slow disk. The monitor names that rank.

Pass --fixed to give both ranks a fast disk.
"""

import sys
import time

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

from utilcallbacks.lightning import GPUMonitor


class Digits(Dataset):
    """The digits, each of which takes `seconds_a_read` to read."""

    def __init__(self, seconds_a_read: float) -> None:
        images, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(images / 16, dtype=torch.float32)
        self.labels = torch.tensor(labels)
        self.seconds_a_read = seconds_a_read

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.seconds_a_read:
            time.sleep(self.seconds_a_read)  # stands in for a read over the network
        return self.images[index], self.labels[index]


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def train_dataloader(self) -> DataLoader:
        slow = self.global_rank == 1 and "--fixed" not in sys.argv
        return DataLoader(Digits(0.003 if slow else 0), 32, shuffle=True)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        callbacks=[GPUMonitor()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier())


if __name__ == "__main__":
    main()
