"""A digit classifier with one line that runs on the CPU. The monitor names it.

Run it again with --fixed, and the warning is gone.
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from utilcallbacks.lightning import GPUMonitor


class Spectrum(nn.Module):
    """The strength of each spatial frequency, which changes little when a digit shifts."""

    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.fixed = fixed

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.fixed:
            return torch.fft.fft2(images).abs().log1p()
        return torch.fft.fft2(images.cpu()).abs().log1p().to(images.device)


class Classifier(L.LightningModule):
    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.spectrum = Spectrum(fixed)
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        images, labels = batch
        logits = self.layers(torch.stack([images, self.spectrum(images)], 1))
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="compute the spectrum on the GPU")
    fixed = parser.parse_args().fixed

    L.seed_everything(0, verbose=False)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)
    data = TensorDataset(images, torch.tensor(digits.target))

    trainer = L.Trainer(
        max_epochs=2,
        callbacks=[GPUMonitor()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(fixed), DataLoader(data, 16, shuffle=True))


if __name__ == "__main__":
    main()
