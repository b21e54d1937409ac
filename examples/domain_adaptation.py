"""Trains a digit classifier on clean images, and adapts it to faded ones that have no labels."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastmmd


def accuracy_on_target(source: Tensor, labels: Tensor, target: Tensor, truth: Tensor, weight: float) -> float:
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
    classifier = nn.Linear(32, 10)
    optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], 3e-3)
    alignment = fastmmd.MMDLoss(sigmas="ladder")  # five bandwidths that follow the features' scale
    for _ in range(300):
        rows = torch.randint(len(source), (128,))
        features = encoder(source[rows])
        loss = nn.functional.cross_entropy(classifier(features), labels[rows])
        if weight:
            loss = loss + weight * alignment(features, encoder(target[torch.randint(len(target), (128,))]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (classifier(encoder(target)).argmax(1) == truth).float().mean().item()


def main() -> None:
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    faded = 0.5 * images[1::2] + torch.linspace(0, 0.8, 8).repeat(8)  # low contrast, lit from one side
    for name, weight in (("without MMD", 0.0), ("with MMD", 1.0)):
        accuracy = accuracy_on_target(images[::2], labels[::2], faded, labels[1::2], weight)
        print(f"target accuracy {name}: {accuracy:.2f}")


if __name__ == "__main__":
    main()
