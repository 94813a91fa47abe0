"""Train a small classifier on scikit-learn's digits in a hand-written loop, with the monitor."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from utilcallbacks.torch import GPUMonitor


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, validation = random_split(digits, [0.8, 0.2])
    train_loader = DataLoader(train, 16, True)
    validation_loader = DataLoader(validation, 64)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    with GPUMonitor(model, optimizer) as monitor:
        for _ in range(3):
            for images, labels in monitor.epoch(train_loader):
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

            correct = torch.zeros((), device=device)
            with torch.no_grad():
                for images, labels in monitor.validation(validation_loader):
                    correct += (model(images.to(device)).argmax(1) == labels.to(device)).sum()
    print(f"validation accuracy: {correct.item() / len(validation):.1%}")


if __name__ == "__main__":
    main()
