"""The benchmark's data: random, real, and the states that training passes through."""

import functools
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from fastmmd.data import as_images, load_array


@functools.cache
def _photographs(path: Path | None) -> Tensor:
    """32×32 colour images in [−1, 1]: those in `path`, or crops of the two photographs in scikit-learn."""
    if path is not None:
        images = as_images(load_array(path / "train.npz" if path.is_dir() else path, prefer="images"))
        return adaptive_avg_pool2d(images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 127.5 - 1, 32)
    from sklearn.datasets import load_sample_images

    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    return photos.unfold(2, 32, 5).unfold(3, 32, 5).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


def two_sets(
    data: str, rows: int, features: int, seed: int, images: Path | None = None
) -> tuple[Tensor, Tensor]:
    source = torch.Generator().manual_seed(seed)
    a, b = (torch.randn(rows, features, generator=source) for _ in range(2))
    if data == "random":
        return a, b + 0.1
    if data == "equal means":
        return a - a.mean(0), b - b.mean(0)
    if data == "clusters":
        centres = 3 * torch.randn(12, features, generator=source)
        first, second = centres[torch.randint(12, (2, rows), generator=source)]
        return first + 0.05 * a, second + 0.05 * b
    photos = _photographs(images)
    chosen = photos[torch.randperm(len(photos), generator=source)[torch.arange(2 * rows) % len(photos)]]
    chosen = chosen if features % 3 == 0 else chosen.mean(1, keepdim=True)
    flat = adaptive_avg_pool2d(chosen, math.isqrt(features // chosen.shape[1])).flatten(1)
    if data == "untrained":  # A new generator draws nearly the same picture every time.
        return flat[:rows], 0.2 * a[:1] + 0.01 * b
    return flat[:rows], flat[rows:]
