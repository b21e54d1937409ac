"""The benchmark's data: random, clustered, padded, embeddings and real images."""

import functools
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from fastmmd.data import as_images, load_array

KINDS = ("random", "clustered", "padded", "embedded", "images")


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
    if data == "clustered":
        centres = 3 * torch.randn(12, features, generator=source)
        first, second = centres[torch.randint(12, (2, rows), generator=source)]
        return first + 0.05 * a, second + 0.05 * b
    if data == "padded":
        present = torch.rand(2, rows, 1, generator=source) > 0.2
        return a * present[0], (b + 0.1) * present[1]
    if data == "embedded":  # Unit vectors that share a direction, and vary mostly along a few others.
        mixing = torch.randn(8, features, generator=source)
        factors = torch.randn(2, rows, 8, generator=source) + torch.tensor([0.0, 0.1])[:, None, None]
        vectors = 4 * mixing[0] + factors @ mixing / 2 + torch.stack([a, b]) / 2
        first, second = vectors / vectors.norm(dim=2, keepdim=True) if features > 1 else vectors
        return first, second
    photos = _photographs(images)
    chosen = photos[torch.randperm(len(photos), generator=source)[torch.arange(2 * rows) % len(photos)]]
    side = math.ceil(math.sqrt(features / 3))
    flat = interpolate(chosen, side, mode="bilinear", antialias=True).flatten(1)[:, :features]
    return flat[:rows].contiguous(), flat[rows:].contiguous()
