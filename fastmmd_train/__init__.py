"""Trains and samples the GMMN-DP image generator with fastmmd."""

import time
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ._config import Config

__all__ = ["Config", "evaluate", "interpolate", "load_generator", "sample", "train"]

# The work is imported on use, so that a missing `train` extra reaches the command line's hint.


def train(config: Config, *, resume: bool = False, overwrite: bool = False) -> Path:
    """Train, and return the run folder. On `resume`, settings left at None come from the run."""
    began = time.monotonic()
    from ._training import train

    return train(config, resume, overwrite, began)


def load_generator(run: str | Path, device: str = "cpu") -> nn.Module:
    """A run's generator in eval mode. It maps (N, code_dim + noise_dim) inputs to N×C×H×W images in [−1, 1].

    An input is a code, then `noise_dim` uniform numbers in [0, 1). The module's `codes` holds the code of
    each training image, and sampling adds `bandwidth` times Gaussian noise to one of them.
    """
    from ._sampling import Sampler

    sampler = Sampler.open(Path(run), device)
    network, config = sampler.generator, sampler.config
    network.register_buffer("codes", sampler.codes.to(sampler.device), persistent=False)
    bandwidth = 1.0 if config.loss == "mmd" else config.bandwidth  # Plain GMMN has one code, which is 0.
    vars(network).update(code_dim=sampler.codes.shape[1], noise_dim=config.noise_dim, bandwidth=bandwidth)
    return network


def sample(
    run: str | Path,
    count: int = 64,
    *,
    bandwidth: float | None = None,
    seed: int = 0,
    label: str | int | None = None,
    device: str | None = None,
) -> Tensor:
    """uint8 N×H×W×C images, from a Gaussian KDE of width `bandwidth` over the training codes."""
    from ._sampling import Sampler

    return Sampler.open(Path(run), device).sample(count, bandwidth, seed, label)


def interpolate(
    run: str | Path,
    *,
    dimension: int | None = None,
    frames: int = 10,
    seed: int = 0,
    device: str | None = None,
) -> Tensor:
    """uint8 8×frames×H×W×C: four sweeps of one code dimension over [−3, 3], then four paths between codes."""
    from ._sampling import Sampler

    return Sampler.open(Path(run), device).interpolate(dimension, frames, seed)


def evaluate(run: str | Path, **options: Any) -> dict[str, Any]:
    """Score a run, and write `evaluation.json`, `evaluation.md` and pictures. Options are the command's."""
    from ._evaluation import evaluate

    return evaluate(Path(run), **options)
