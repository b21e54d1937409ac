"""Trains and samples the GMMN-DP image generator with fastmmd."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ._config import Config

__all__ = ["Config", "evaluate", "interpolate", "sample", "train"]

# The work is imported on use, so that a missing `train` extra reaches the command line's hint.


def train(config: Config, *, resume: bool = False, overwrite: bool = False) -> Path:
    """Train, and return the run folder. On `resume`, settings left at None come from the run."""
    from ._training import train

    return train(config, resume, overwrite)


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

    return Sampler(Path(run), device).sample(count, bandwidth, seed, label)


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

    return Sampler(Path(run), device).interpolate(dimension, frames, seed)


def evaluate(run: str | Path, **options: Any) -> dict[str, Any]:
    """Score a run, and write `evaluation.json`, `evaluation.md` and pictures. Options are the command's."""
    from ._evaluation import evaluate

    return evaluate(Path(run), **options)
