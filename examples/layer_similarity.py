"""CKA between the layers of one network: neighbours are alike, and distant layers less so."""

import torch
from torch import nn

import fastmmd


def main() -> None:
    torch.manual_seed(0)
    activations = [torch.randn(1000, 32)]
    with torch.no_grad():
        for width in (256, 128, 64, 16):
            activations.append(nn.Linear(activations[-1].shape[1], width)(activations[-1]).relu())
    for first in activations:  # Layers of different widths can be compared.
        print(*(f"{fastmmd.cka(first, second, unbiased=True):.2f}" for second in activations))


if __name__ == "__main__":
    main()
