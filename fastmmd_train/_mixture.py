"""A mixture of low-rank Gaussians on pixels, whose samples are the sharp recipe's sketches.

Each class is split into modes, whose images have one shape and pose in a frozen encoder's eyes. A mode has
far fewer axes than images, so it holds what they share and cannot give one of them back.
"""

import time

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize
from tqdm import tqdm

from ._config import Config
from ._datasets import to_float
from ._encoder import FrozenEncoder
from ._models import seeded
from ._state import Mixture

FITTED_IMAGES = {"tiny": 2000, "small": 20_000, "paper": 65_536}
MODE_IMAGES, AXES_PER_IMAGE, SKETCH_SIDE = 40, 0.4, 32
SHAPE_STAGE, SHAPE_SIDE, SHAPE_DIMENSIONS, BASIS_IMAGES = 2, 8, 64, 2000
BATCH = 50


def sketch_size(height: int, width: int) -> tuple[int, int]:
    return min(height, SKETCH_SIDE), min(width, SKETCH_SIDE)


@torch.no_grad()
def fit_mixture(
    config: Config, images: Tensor, labels: Tensor, device: torch.device, deadline: float
) -> Mixture:
    """If the `deadline` comes first, it is fitted to fewer images."""
    with seeded(config.seed, "mixture"):
        classes = int(labels.max()) + 1
        chosen = _classes_in_turn(labels)[: max(classes, FITTED_IMAGES[config.preset])]
        encoder = FrozenEncoder(config.encoder, SHAPE_STAGE).to(device)
        shapes = _shapes(encoder, images, chosen, max(classes, BASIS_IMAGES // 4), deadline)
        order = labels[chosen[: len(shapes)]].argsort(stable=True)
        chosen, class_sizes = chosen[order], labels[chosen[order]].bincount()
        modes, count = [], 0
        for rows in shapes[order].split(class_sizes.tolist()):
            modes.append(count + _even_clusters(rows, max(1, round(len(rows) / MODE_IMAGES))))
            count = int(modes[-1].max()) + 1

    mode_of = torch.cat(modes)
    size = sketch_size(*images.shape[1:3])
    rank = config.noise_dim - 1
    means = torch.zeros(count, images.shape[3] * size[0] * size[1], dtype=torch.float16)
    axes = means.new_zeros(count, rank, means.shape[1])
    coordinates = torch.zeros(len(chosen), rank)
    for mode, members in enumerate(mode_of.argsort(stable=True).split(mode_of.bincount().tolist())):
        rows = adaptive_avg_pool2d(to_float(images[chosen[members]]), size).flatten(1)
        means[mode], rows = rows.mean(0), rows - rows.mean(0)
        kept = min(rank, round(AXES_PER_IMAGE * len(rows)))
        loadings = torch.linalg.eigh(rows.double() @ rows.double().T)[1].flip(1)[:, :kept].float()
        axes[mode, :kept] = loadings.T @ rows / len(rows) ** 0.5
        coordinates[members, :kept] = loadings * len(rows) ** 0.5
    return Mixture(
        images=chosen, modes=mode_of, coordinates=coordinates, class_sizes=class_sizes, means=means, axes=axes
    )


def _classes_in_turn(labels: Tensor) -> Tensor:
    """Shuffled image numbers, of which every prefix holds the classes as evenly as it can."""
    order = torch.randperm(len(labels))
    order = order[labels[order].argsort(stable=True)]
    sizes = labels.bincount()
    turn = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    return order[turn.argsort(stable=True)]


def _shapes(encoder: nn.Module, images: Tensor, chosen: Tensor, least: int, deadline: float) -> Tensor:
    """Unit rows that say which features an image has where, for the first `least` or more of `chosen`."""
    device = next(encoder.parameters()).device

    def described(numbers: Tensor) -> Tensor:
        maps = normalize(encoder(to_float(images[numbers].to(device)))[-1], dim=3).permute(0, 3, 1, 2)
        return adaptive_avg_pool2d(maps, min(SHAPE_SIDE, *maps.shape[2:])).flatten(1)

    batches = tqdm(chosen.split(BATCH), desc="modes", mininterval=0.5, unit_scale=BATCH)
    in_time = (
        described(numbers)
        for index, numbers in enumerate(batches)
        if index * BATCH < least or time.monotonic() < deadline
    )
    first = torch.cat([rows for _, rows in zip(range(BASIS_IMAGES // BATCH), in_time, strict=False)])
    mean = first.mean(0)
    basis = torch.pca_lowrank(first - mean, min(SHAPE_DIMENSIONS, *first.shape), center=False, niter=1)[2]
    return normalize(torch.cat([(first - mean) @ basis, *((rows - mean) @ basis for rows in in_time)])).cpu()


def _even_clusters(rows: Tensor, count: int) -> Tensor:
    """k-means with Sinkhorn's balancing, as a mode of a few images would draw copies of them."""
    centres = rows[torch.randperm(len(rows))[:count]]
    for _ in range(15):
        distances = torch.cdist(rows, centres).square()
        shares = (distances / (-0.03 * distances.mean()).clamp(max=-1e-12)).softmax(1) + 1e-20
        for _ in range(10):
            shares = normalize(normalize(shares, 1, dim=0, eps=1e-30), 1, dim=1, eps=1e-30)
        nearest = shares.argmax(1)
        sizes = nearest.bincount(minlength=count)
        centres = (1e-3 * centres).index_add(0, nearest, rows) / (sizes[:, None] + 1e-3)
    return shares[:, sizes >= len(rows) / count / 2].argmax(1)
