"""Chooses 20 digits that stand for all 1,797, by adding the row that the chosen ones miss most."""

import torch
from sklearn.datasets import load_digits

import fastmmd


def main() -> None:
    torch.manual_seed(0)
    rows = torch.from_numpy(load_digits().data).float()
    kernel = fastmmd.kernels.Gaussian(fastmmd.median_sigma(rows).item() / 2)
    density = fastmmd.kernel_matmul(rows, rows, torch.full((len(rows),), 1 / len(rows)), kernel=kernel)
    chosen, covered = [], torch.zeros(len(rows))
    for count in range(1, 21):
        chosen.append(int((density - covered / count).argmax()))
        covered += fastmmd.gram(rows, rows[chosen[-1:]], kernel=kernel)[:, 0]

    for name, picks in (("random", torch.randperm(len(rows))[:20].tolist()), ("chosen", chosen)):
        print(f"{name}: MMD² = {fastmmd.mmd2(rows, rows[picks], kernel=kernel):.4f}")


if __name__ == "__main__":
    main()
