"""Worst errors against the float64 reference in each hard regime: `python -m bench.accuracy [BACKEND]`."""

import argparse
import warnings
from functools import partial

import torch

import fastmmd
from fastmmd import reference

from . import regimes
from .regimes import relative_error, value_and_gradients

# Few long rows, many rows, and many short rows: each takes another path through both backends.
SHAPES = ((45, 38, 300), (261, 140, 19), (261, 140, 3))


def errors(
    regime: str, shape: tuple[int, int, int], backend: str, device: str, kind: str = "dense"
) -> dict[str, float]:
    """Errors of the gram matrix (absolute), the losses (as shares of their bounds) and their gradients."""
    n, m, features = shape
    a, b, sigmas = regimes.make(regime, n, n, features)
    fewer = b if regime == "close" else b[:m]
    y = regimes.conditions(kind, n)
    gram = fastmmd.rbf_gram(a.to(device), fewer.to(device), sigmas=sigmas, backend=backend).cpu()
    found = {"gram": (gram - reference.rbf_gram(a, fewer, sigmas=sigmas)).abs().max().item()}
    losses = {
        "mmd2": (
            fewer,
            1.0,
            partial(fastmmd.mmd2, sigmas=sigmas, backend=backend),
            partial(reference.mmd2, sigmas=sigmas),
        ),
        "cmmd": (
            b,
            reference.cmmd_weights(y).abs().sum().item(),
            lambda x, x_gen: fastmmd.cmmd(x, y.to(device), x_gen, sigmas=sigmas, backend=backend),
            lambda x, x_gen: reference.cmmd(x, y, x_gen, sigmas=sigmas),
        ),
    }
    for name, (other, weight, ours, exact) in losses.items():
        value, gradients = value_and_gradients(ours, a.to(device), other.to(device))  # type: ignore[arg-type]
        truth, true_gradients = value_and_gradients(exact, a.double(), other.double())  # type: ignore[arg-type]
        found[name] = abs(value.item() - truth.item()) / (3e-5 * abs(truth.item()) + 3e-7 * weight)
        found[f"{name} gradient"] = max(map(relative_error, gradients, true_gradients))
    found["rke"] = abs(
        fastmmd.rke(a.to(device), sigma=sigmas[-3], backend=backend).item()
        - reference.rke(a, sigma=sigmas[-3]).item()
    )
    return found


def is_within_bounds(found: dict[str, float], regime: str) -> bool:
    """Those of docs/accuracy.md. A NaN is not."""
    gradient = 1e-3 if regime == "close" else 1e-4
    bounds = {
        "gram": 1e-4,
        "rke": 1e-5,
        "mmd2": 1,
        "cmmd": 1,
        "mmd2 gradient": gradient,
        "cmmd gradient": gradient,
    }
    return all(found[name] <= bound for name, bound in bounds.items())


def main() -> None:
    warnings.filterwarnings("ignore", "with one draw for each condition")  # Nothing is trained here.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="auto")
    backend = parser.parse_args().backend
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for index, regime in enumerate(regimes.REGIMES):
        runs = [errors(regime, shape, backend, device) for shape in SHAPES]
        if index == 0:
            print("| regime | " + " | ".join(runs[0]) + " |\n" + "|---" * (len(runs[0]) + 1) + "|")
        print(
            f"| {regime} | "
            + " | ".join(f"{torch.tensor([run[key] for run in runs]).max():.1g}" for key in runs[0])
            + " |",
            flush=True,
        )


if __name__ == "__main__":
    main()
