"""Trains and samples the GMMN-DP image generator with fastmmd."""

import time
from pathlib import Path
from typing import Any

from ._config import Config
from ._sampling import interpolate, load_generator, sample

__all__ = ["Config", "evaluate", "interpolate", "load_generator", "sample", "train"]

# These two import their work on use, so that a missing `train` extra reaches the command line's hint.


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


def evaluate(run: str | Path, **options: Any) -> dict[str, Any]:
    """Score a run against held-out images, and write `evaluation.json`, `evaluation.md` and pictures into it.

    Args:
        run: A run folder.
        **options: The flags of `python -m fastmmd_train evaluate`: `count`, `bandwidths`, `features`,
            `model`, `data`, `held_out`, `seed` and `device`.

    Returns:
        What `evaluation.json` holds.

    Raises:
        FileNotFoundError, ValueError: For a missing or damaged checkpoint, or an argument that is unsuited.

    Example:
        >>> fastmmd_train.evaluate(run, count=20, bandwidths=[0.3], features=["pixels"])["count"]
        20
    """
    from ._evaluation import evaluate

    return evaluate(Path(run), **options)
