"""Inputs on which the textbook float32 formula fails."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastmmd import PAPER_SIGMAS

REGIMES = ("plain", "offset", "pixels", "clusters", "duplicates", "outlier", "one-feature", "close")


def make(
    regime: str, n: int, m: int, features: int, seed: int = 0
) -> tuple[Tensor, Tensor, tuple[float, ...]]:
    """(a, b, sigmas) in float32 on CPU. `close` pairs the first min(n, m) rows."""
    generator = torch.Generator().manual_seed(seed)
    features = 1 if regime == "one-feature" else features
    a, b = (torch.randn(rows, features, generator=generator) for rows in (n, m))
    b = 0.9 * b + 0.1
    sigmas: tuple[float, ...] = PAPER_SIGMAS
    if regime == "offset":
        a, b = a + 1e4, b + 1e4
    elif regime == "pixels":
        a, b = ((128 + 50 * rows).clamp(0, 255).round() for rows in (a, b))
        b[::3] = (a[torch.arange(0, m, 3) % n] + (b[::3] > 200)).clamp(max=255)
        sigmas = (*PAPER_SIGMAS, 50 * features**0.5)
    elif regime == "clusters":
        a[::2] += 1e3
        b[::2] += 1e3
    elif regime == "duplicates":
        a, b = 3 * a[torch.arange(n) % 5], 3 * torch.cat([a[:3], b[:4]])[torch.arange(m) % 7]
    elif regime == "outlier":
        a[n // 2] = 1e8
    elif regime == "close":
        b = a[torch.arange(m) % n] + 1e-4 * torch.randn(m, features, generator=generator)
    return a, b, sigmas


def conditions(kind: str, rows: int, seed: int = 0) -> Tensor:
    """Conditions whose W is dense, diagonal (as in the paper), from a singular K, or from labels."""
    generator = torch.Generator().manual_seed(seed + 100)
    if kind == "labels":
        return torch.randint(4, (rows,), generator=generator)
    if kind == "diagonal":
        return torch.randn(rows, 64, generator=generator)
    y = torch.randn(rows, 3, generator=generator)
    return y[torch.arange(rows) % 6] if kind == "singular" else y


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite where either holds a NaN, which `max` would drop and a comparison could let pass."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()
    return math.inf if math.isnan(error) else error


def value_and_gradients(
    function: Callable[..., Tensor], *inputs: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    value = function(*leaves)
    return value.detach(), torch.autograd.grad(value.sum(), [x for x in leaves if x.requires_grad])


def everyday_sets(rows: int, features: int, seed: int = 0) -> dict[str, tuple[Tensor, Tensor]]:
    """Ordinary data that must not need the float64 redo."""
    source = torch.Generator().manual_seed(seed)
    noise = torch.randn(2, rows, features, generator=source)
    classes = torch.randint(10, (2, rows), generator=source)
    centres = torch.randn(10, features, generator=source)
    with_nan = noise.clone()
    with_nan[1, 0, 0] = torch.nan
    sets = {
        "plain": noise,
        "padding": noise * (torch.rand(2, rows, 1, generator=source) > 0.2),
        "one-hot": torch.eye(10, features)[classes],
        "nearly parallel": torch.nn.functional.normalize(1 + 0.14 * noise, dim=2),
        "small values": 0.01 * noise,
        "ten clusters": 3 * centres[classes] + 0.05 * noise,
        "equal means": noise - noise.mean(1, keepdim=True),
        "untrained generator": torch.stack([noise[0], 0.2 * centres[0] + 0.01 * noise[1]]),
        "a NaN": with_nan,
    }
    return {name: (both[0], both[1]) for name, both in sets.items()}
