"""Trains and samples the GMMN-DP image generator with fastmmd."""

import time
from pathlib import Path
from typing import Any

from torch import Generator, Tensor, nn

from ._config import Config, seed_number

__all__ = ["Config", "evaluate", "interpolate", "load_generator", "sample", "train"]

# The work is imported on use, so that a missing `train` extra reaches the command line's hint.


def train(config: Config, *, resume: bool = False, overwrite: bool = False) -> Path:
    """Train a generator, as `python -m fastmmd_train DATASET` does.

    Args:
        config: The settings.
        resume: Go on from the checkpoint in `config.out`. Settings left at None come from the run.
        overwrite: Replace the run in `config.out`.

    Returns:
        The run folder.

    Raises:
        FileExistsError: If the folder holds a run, and neither switch is given.
        ValueError: For a bad setting, or one that a resumed run cannot change.
        FloatingPointError: If the loss diverges. The last good checkpoint is kept.

    Example:
        >>> config = fastmmd_train.Config("digits", out="first", preset="tiny", steps=5, vae_steps=5)
        >>> fastmmd_train.train(config).name  # doctest: +ELLIPSIS
        device ...
        'first'
    """
    began = time.monotonic()
    from ._training import train

    return train(config, resume, overwrite, began)


def load_generator(run: str | Path, device: str = "cpu") -> nn.Module:
    """A run's generator, as a plain module in eval mode.

    Args:
        run: A run folder.
        device: Where to put it.

    Returns:
        A module that maps (N, code_dim + noise_dim) inputs to N×C×H×W images in [−1, 1]. An input is a code,
        then `noise_dim` uniform numbers in [0, 1). Its `codes` holds the code of each training image, and
        sampling adds `bandwidth` times Gaussian noise to one of them.

    Raises:
        FileNotFoundError, ValueError: If `run` has no checkpoint or a damaged one, or an argument does not
            suit it.

    Example:
        >>> generator = fastmmd_train.load_generator(run)
        >>> generator(torch.cat([generator.codes[:4], torch.rand(4, generator.noise_dim)], 1)).shape
        torch.Size([4, 1, 8, 8])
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
    seed: int | Generator = 0,
    label: str | int | None = None,
    device: str | None = None,
) -> Tensor:
    """Draw images from a run.

    Args:
        run: A run folder.
        count: How many.
        bandwidth: Of the Gaussian KDE over the training codes; by default the run's.
        seed: An integer or a `torch.Generator`.
        label: A class to draw, for a run that was partitioned by labels or by k-means.
        device: Where the generator runs; by default a GPU if there is one.

    Returns:
        uint8 N×H×W×C images.

    Raises:
        FileNotFoundError, ValueError: If `run` has no checkpoint or a damaged one, or an argument does not
            suit it.

    Example:
        >>> fastmmd_train.sample(run, 4).shape
        torch.Size([4, 8, 8, 1])
    """
    from ._sampling import Sampler

    return Sampler.open(Path(run), device).sample(count, bandwidth, seed_number(seed), label)


def interpolate(
    run: str | Path,
    *,
    dimension: int | None = None,
    frames: int = 10,
    seed: int | Generator = 0,
    device: str | None = None,
) -> Tensor:
    """Four sweeps of one code dimension over [−3, 3], and then four paths between codes.

    Args:
        run: A run folder.
        dimension: The one to sweep; by default the four that change the image most.
        frames: How many images in each row.
        seed, device: See `sample`.

    Returns:
        uint8 8×frames×H×W×C images.

    Raises:
        FileNotFoundError, ValueError: If `run` has no checkpoint or a damaged one, or an argument does not
            suit it.

    Example:
        >>> fastmmd_train.interpolate(run, frames=3).shape
        torch.Size([8, 3, 8, 8, 1])
    """
    from ._sampling import Sampler

    return Sampler.open(Path(run), device).interpolate(dimension, frames, seed_number(seed))


def evaluate(run: str | Path, **options: Any) -> dict[str, Any]:
    """Score a run against held-out images, and write `evaluation.json`, `evaluation.md` and pictures into it.

    Args:
        run: A run folder.
        **options: The flags of `python -m fastmmd_train evaluate`: `count`, `bandwidths`, `features`,
            `model`, `data`, `held_out`, `seed` and `device`.

    Returns:
        What `evaluation.json` holds.

    Raises:
        FileNotFoundError, ValueError: If `run` has no checkpoint or a damaged one, or an argument does not
            suit it.

    Example:
        >>> fastmmd_train.evaluate(run, count=20, bandwidths=[0.3], features=["pixels"])["count"]
        20
    """
    from ._evaluation import evaluate

    return evaluate(Path(run), **options)
