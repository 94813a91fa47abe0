"""An audio classifier with one line that runs on the CPU. The monitor names it.

Run it again with --fixed: the warning is gone, and training is faster.
"""

import argparse
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from utilcallbacks.lightning import GPUMonitor

SAMPLE_RATE = 16_000
NOTES = 12


class Spectrum(nn.Module):
    """The strength of each frequency, after a median filter has removed clicks."""

    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.fixed = fixed

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        windows = audio.unfold(1, size=11, step=4)
        if self.fixed:
            clean = windows.median(dim=2).values
        else:
            clean = windows.cpu().median(dim=2).values.to(audio.device)
        power = torch.fft.rfft(clean.unfold(1, size=256, step=256)).abs().mean(dim=1)
        return (power / power.mean()).log()


class NoteClassifier(L.LightningModule):
    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.spectrum = Spectrum(fixed)
        self.layers = nn.Sequential(
            nn.Linear(129, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, NOTES),
        )

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        audio, notes = batch
        loss = nn.functional.cross_entropy(self.layers(self.spectrum(audio)), notes)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def noisy_notes(clips: int) -> TensorDataset:
    """One-second clips, each of one note of an octave under white noise."""
    notes = torch.randint(NOTES, (clips,))
    hertz = 440 * 2 ** (notes / NOTES)
    seconds = torch.arange(SAMPLE_RATE) / SAMPLE_RATE
    tones = torch.sin(2 * torch.pi * hertz[:, None] * seconds)
    return TensorDataset(tones + torch.randn_like(tones), notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="take the median on the GPU")
    fixed = parser.parse_args().fixed

    L.seed_everything(0, verbose=False)
    loader = DataLoader(noisy_notes(clips=2880), batch_size=32, shuffle=True)
    trainer = L.Trainer(
        max_epochs=2,
        devices=1,
        callbacks=[GPUMonitor()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    started = time.perf_counter()
    trainer.fit(NoteClassifier(fixed), loader)
    loss = trainer.callback_metrics["loss"].item()  # also waits for the GPU to finish
    print(f"trained in {time.perf_counter() - started:.1f} s, to a loss of {loss:.3f}")


if __name__ == "__main__":
    main()
