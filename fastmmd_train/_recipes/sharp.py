"""Learns each class's distribution, and never pairs a sample with a training image.

The loss is the energy distance between a few samples and many real images of one class: in pixels, at each
position of a frozen encoder's feature maps, which asks for shape, and over all positions, which asks for
texture.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

import fastmmd
from fastmmd.kernels import Energy

from .._config import Config
from .._datasets import to_float
from .._models import random_source
from .._ranks import Ranks
from .._refiner import Refiner
from .._state import Partition
from .encoder import FrozenEncoder

SAMPLES_PER_CLASS, REAL_PER_CLASS = 16, 64
CACHED_IMAGES, CACHED_BYTES = {"tiny": 1024, "small": 4096, "paper": 65_536}, 4 << 30
POSITIONS, TEXTURE_ROWS, TEXTURE_GROUPS = 64, 512, 4
THUMBNAIL, WARM_UP = 16, 0.05


class SharpLoss:
    def __init__(self, config: Config, images: Tensor, partition: Partition, ranks: Ranks) -> None:
        assert partition.labels is not None
        self.config, self.images, self.labels, device = config, images, partition.labels, ranks.device
        self.encoder = FrozenEncoder(config.encoder).to(device)
        self.codes = 3 * torch.eye(partition.codes.shape[1], device=device)
        size = sum(2 * stage.numel() for stage in self._describe(to_float(images[:1].to(device))))
        chosen, self.starts, self.sizes = self._even_choice(
            min(CACHED_IMAGES[config.preset], CACHED_BYTES // size)
        )
        described = (
            [stage.half() for stage in self._describe(to_float(images[part].to(device)))]
            for part in chosen.split(128)
        )
        self.real = [torch.cat(parts) for parts in zip(*described, strict=True)]
        self.units = [self._spread(stage) for stage in self.real]
        self.shares = self.labels.bincount().float().to(device)

        groups = max(1, config.batch_size // SAMPLES_PER_CLASS)
        self.classes = self.starts.new_zeros(groups)
        self.noise = self.codes.new_empty(groups, config.batch_size // groups, config.noise_dim)
        self.picks = self.codes.new_empty(groups, REAL_PER_CLASS)
        self.places = self.codes.new_empty(3, TEXTURE_GROUPS * TEXTURE_ROWS)

    @staticmethod
    def network(config: Config, code_dim: int, shape: tuple[int, ...]) -> nn.Module:
        return Refiner(code_dim, config.noise_dim, config.widths, shape)

    def initialise(self, network: nn.Module) -> None:
        assert isinstance(network, Refiner)
        network.fit_sketches(self.images, self.labels)

    def _even_choice(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Image numbers, sorted by class, with each class's start and size among them."""
        order = torch.randperm(len(self.labels), generator=random_source(self.config.seed, "cached"))
        classes = order[self.labels[order].argsort(stable=True)].split(self.labels.bincount().tolist())
        kept = [members[: max(2, count // len(classes))] for members in classes]
        sizes = torch.tensor([len(members) for members in kept], device=self.codes.device)
        return torch.cat(kept), sizes.cumsum(0) - sizes, sizes

    def _describe(self, images: Tensor) -> list[Tensor]:
        """(N, positions, features) for a thumbnail, as one position, and for each of the encoder's stages."""
        thumbnails = adaptive_avg_pool2d(
            images, (min(images.shape[2], THUMBNAIL), min(images.shape[3], THUMBNAIL))
        )
        return [thumbnails.flatten(1).unsqueeze(1), *(maps.flatten(1, 2) for maps in self.encoder(images))]

    @staticmethod
    def _spread(stage: Tensor) -> float:
        rows = stage[:: 1 + len(stage) // 256].flatten(0, 1).float()
        return max(1e-3, rows.var(0, correction=0).sum().mul(2).sqrt().item())

    def stage(self, step: int, draws: torch.Generator) -> None:
        distinct = len(self.classes) <= len(self.shares)
        self.classes.copy_(torch.multinomial(self.shares, len(self.classes), not distinct, generator=draws))
        for numbers in (self.noise, self.picks, self.places):
            numbers.uniform_(generator=draws)

    def inputs(self) -> Tensor:
        codes = self.codes[self.classes].unsqueeze(1).expand(-1, self.noise.shape[1], -1)
        return torch.cat([codes, self.noise], 2).flatten(0, 1)

    def __call__(self, generated: Tensor) -> Tensor:
        chosen = self.starts[self.classes, None] + (self.picks * self.sizes[self.classes, None]).long()
        loss = generated.new_zeros(())
        for cached, samples, unit in zip(self.real, self._describe(generated), self.units, strict=True):
            real = cached[chosen]
            loss = loss + self._shape(real, samples.unflatten(0, self.noise.shape[:2])) / unit
            if cached.shape[1] > 1:
                texture = self._texture(real.flatten(0, 2), samples.flatten(0, 1))
                loss = loss + self.config.texture_weight * texture / unit
        return loss

    def _shape(self, real: Tensor, samples: Tensor) -> Tensor:
        """Both are (classes, images, positions, features). Each class and position is one problem."""
        at = _spread_over(real.shape[2], self.places[0, :POSITIONS])
        real, samples = (rows.index_select(2, at).transpose(1, 2).float() for rows in (real, samples))
        return self._distance(real, samples, batch_dims=2)

    def _texture(self, real: Tensor, samples: Tensor) -> Tensor:
        """Some positions of all images, dealt into a few groups, which cost less than one large one."""
        groups = min(TEXTURE_GROUPS, max(1, min(len(real), len(samples)) // TEXTURE_ROWS))

        def dealt(pool: Tensor, places: Tensor) -> Tensor:
            at = _spread_over(len(pool), places[: groups * TEXTURE_ROWS])
            return pool.index_select(0, at).float().unflatten(0, (-1, groups)).transpose(0, 1)

        return self._distance(dealt(real, self.places[1]), dealt(samples, self.places[2]), batch_dims=1)

    def _distance(self, real: Tensor, samples: Tensor, batch_dims: int) -> Tensor:
        """Unbiased, as self-pairs would reward samples for being alike."""
        options = {"kernel": Energy(), "unbiased": True, "backend": self.config.backend}
        return fastmmd.mmd2(real, samples, batch_dims=batch_dims, **options).mean()  # type: ignore[arg-type]

    def learning_rate_share(self, progress: float) -> float:
        return max(0.02, min(1, WARM_UP + progress / WARM_UP, 2 * (1 - progress)))

    def notes(self) -> list[str]:
        return [
            f"{len(self.shares)} classes or clusters; the features of {len(self.real[0]):,} images are cached"
        ]


def _spread_over(count: int, uniform: Tensor) -> Tensor:
    """For each `uniform` number, a place in its own equal stretch; or all `count` places."""
    numbers = torch.arange(min(count, len(uniform)), device=uniform.device)
    if count <= len(uniform):
        return numbers
    return ((numbers + uniform) * (count / len(uniform))).long().clamp_(max=count - 1)
