"""Learns to turn any sketch of a mode into a picture, by the energy distance in a frozen encoder's maps.

A real image's condition is its mode and its noisy place on that mode's axes. Over all images these are
distributed as the conditions that sampling draws afresh, so no sample has a training image of its own.
CMMD at each position asks for shape, and MMD over all positions for texture.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

import fastmmd
from fastmmd.kernels import Energy

from .._config import Config
from .._datasets import to_float
from .._encoder import FrozenEncoder
from .._ranks import Ranks
from .._refiner import Refiner
from .._state import Partition

KEPT = 0.9  # the correlation of a condition with its image's coordinates
TEXTURE_ROWS, TEXTURE_GROUPS = 512, 2
THUMBNAIL, WARM_UP = 16, 0.05


class SharpLoss:
    def __init__(self, config: Config, images: Tensor, partition: Partition, ranks: Ranks) -> None:
        assert partition.mixture is not None
        self.config, self.mixture, device = config, partition.mixture, ranks.device
        self.options: dict[str, Any] = {"kernel": Energy(), "batch_dims": 1, "backend": config.backend}
        self.encoder = FrozenEncoder(config.encoder).to(device)
        numbers = self.mixture["images"]
        self.images = images[numbers].to(device if config.resident else "cpu")
        self.coordinates = self.mixture["coordinates"].to(device)
        sizes = self.mixture["class_sizes"]
        picks = torch.cat([(torch.arange(size) + 0.5) / size for size in sizes.tolist()])
        self.conditions = torch.cat([partition.codes[numbers], picks[:, None]], 1).to(device)
        some = to_float(self.images[:: 1 + len(numbers) // 128].to(device))
        self.units = [_spread(stage) for stage in self._describe(some)]

        size = config.batch_size
        self.weights = torch.eye(size, device=device) / size  # No two conditions are alike.
        self.batch = numbers.new_empty(size, device=device)
        self.real = images.new_empty((size, *images.shape[1:]), device=device)
        self.noise = self.weights.new_empty(size, config.noise_dim - 1)
        self.places = self.weights.new_empty(2, TEXTURE_GROUPS * TEXTURE_ROWS)

    @staticmethod
    def network(config: Config, partition: Partition, shape: tuple[int, ...]) -> Refiner:
        return Refiner(partition.mixture, config.widths, shape)

    def _describe(self, images: Tensor) -> list[Tensor]:
        """(N, positions, features) for a thumbnail, as one position, and for each of the encoder's stages."""
        thumbnails = adaptive_avg_pool2d(images, [min(side, THUMBNAIL) for side in images.shape[2:]])  # type: ignore[arg-type]
        # Unit length, or the generator wins spread by stamping a blot that excites a few features.
        stages = (normalize(maps.flatten(1, 2), dim=2, eps=0.01) for maps in self.encoder(images))
        return [thumbnails.flatten(1).unsqueeze(1), *stages]

    def stage(self, step: int, draws: torch.Generator) -> None:
        self.batch.random_(len(self.images), generator=draws)
        self.real.copy_(self.images[self.batch.to(self.images.device)])
        self.noise.normal_(generator=draws)
        self.places.uniform_(generator=draws)

    def inputs(self) -> Tensor:
        coordinates = KEPT * self.coordinates[self.batch] + (1 - KEPT**2) ** 0.5 * self.noise
        return torch.cat([self.conditions[self.batch], torch.special.ndtr(coordinates)], 1)

    def __call__(self, generated: Tensor) -> Tensor:
        loss = generated.new_zeros(())
        described = self._describe(to_float(self.real))
        for real, samples, unit in zip(described, self._describe(generated), self.units, strict=True):
            loss = loss + self._shape(real, samples) / unit
            if real.shape[1] > 1:
                loss = loss + self.config.texture_weight * self._texture(real, samples) / unit
        return loss

    def _shape(self, real: Tensor, samples: Tensor) -> Tensor:
        """Each position is one problem."""
        weights = self.weights.expand(real.shape[1], -1, -1)
        x, x_gen = real.transpose(0, 1), samples.transpose(0, 1)
        return fastmmd.cmmd(x, None, x_gen, weights=weights, **self.options).mean()

    def _texture(self, real: Tensor, samples: Tensor) -> Tensor:
        """Some positions of all images, dealt into a few groups, which cost less than one large one."""
        groups = min(TEXTURE_GROUPS, max(1, real.shape[:2].numel() // TEXTURE_ROWS))

        def dealt(maps: Tensor, places: Tensor) -> Tensor:
            at = _spread_over(maps.shape[:2].numel(), places[: groups * TEXTURE_ROWS])
            return maps.flatten(0, 1).index_select(0, at).unflatten(0, (-1, groups)).transpose(0, 1)

        a, b = dealt(real, self.places[0]), dealt(samples, self.places[1])
        # Unbiased, as self-pairs would reward positions for being alike.
        return fastmmd.mmd2(a, b, unbiased=True, **self.options).mean()

    def learning_rate_share(self, progress: float) -> float:
        return max(0.02, min(1, WARM_UP + progress / WARM_UP, 2 * (1 - progress)))

    def notes(self) -> list[str]:
        sizes, modes = self.mixture["class_sizes"], len(self.mixture["means"])
        notes = [f"{len(sizes)} classes or clusters, with {modes:,} modes fitted to {sizes.sum():,} images"]
        if few := int((sizes < 10).sum()):
            notes.append(f"warning: {few} of them have under 10 images, so their samples will be near copies")
        return notes


def _spread(stage: Tensor) -> float:
    return max(1e-3, stage.flatten(0, 1).var(0, correction=0).sum().mul(2).sqrt().item())


def _spread_over(count: int, uniform: Tensor) -> Tensor:
    """For each `uniform` number, a place in its own equal stretch; or all `count` places."""
    numbers = torch.arange(min(count, len(uniform)), device=uniform.device)
    if count <= len(uniform):
        return numbers
    return ((numbers + uniform) * (count / len(uniform))).long().clamp_(max=count - 1)
