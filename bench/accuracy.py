"""Worst errors against the float64 reference in each hard regime: `python -m bench.accuracy [BACKEND]`."""

import argparse
import warnings
from functools import lru_cache, partial
from typing import Any

import torch

import fastmmd
from fastmmd import reference

from . import regimes
from .regimes import relative_error, value_and_gradients

# Few long rows, many rows, and many short rows: each takes another path through both backends.
SHAPES = ((45, 38, 300), (261, 140, 19), (261, 140, 3))


def _results(
    functions: Any, regime: str, shape: tuple[int, int, int], kind: str, device: str, **how: Any
) -> dict[str, Any]:
    """Of `fastmmd` in float32, or of `reference` in float64."""
    n, m, features = shape
    a, b, sigmas = regimes.make(regime, n, n, features)
    a, b = (rows.to(device, torch.float64 if functions is reference else rows.dtype) for rows in (a, b))
    fewer, y = b if regime == "close" else b[:m], regimes.conditions(kind, n).to(device)
    return {
        "gram": functions.rbf_gram(a, fewer, sigmas=sigmas, **how).cpu(),
        "mmd2": value_and_gradients(partial(functions.mmd2, sigmas=sigmas, **how), a, fewer),
        "cmmd": value_and_gradients(lambda x, x_gen: functions.cmmd(x, y, x_gen, sigmas=sigmas, **how), a, b),
        "rke": functions.rke(a, sigma=sigmas[-3], **how).item(),
    }


_exact_results = lru_cache(64)(partial(_results, reference, device="cpu"))  # Every backend meets the same.


def errors(
    regime: str, shape: tuple[int, int, int], backend: str, device: str, kind: str = "dense"
) -> dict[str, float]:
    """Errors of the gram matrix (absolute), the losses (as shares of their bounds) and their gradients."""
    ours, exact = (
        _results(fastmmd, regime, shape, kind, device, backend=backend),
        _exact_results(regime, shape, kind),
    )
    found = {"gram": (ours["gram"] - exact["gram"]).abs().max().item()}
    weights = {
        "mmd2": 1.0,
        "cmmd": reference.cmmd_weights(regimes.conditions(kind, shape[0])).abs().sum().item(),
    }
    for name, weight in weights.items():
        (value, gradients), (truth, true_gradients) = ours[name], exact[name]
        found[name] = abs(value.item() - truth.item()) / (3e-5 * abs(truth.item()) + 3e-7 * weight)
        found[f"{name} gradient"] = max(map(relative_error, gradients, true_gradients))
    return found | {"rke": abs(ours["rke"] - exact["rke"])}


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
