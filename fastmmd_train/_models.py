"""The networks, and the seeds that make every random draw repeatable."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastmmd._engine.ops import Options, multiplies_natively, multiply

WIDE_LAYER = 512 * 512  # input times output channels


def seed_for(seed: int, *purpose: str | int) -> int:
    """Draws are seeded by what they are for, so a resumed run needs no generator state."""
    return int.from_bytes(hashlib.sha256(repr((int(seed), *purpose)).encode()).digest()[:7], "big")


def random_source(seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(seed, *purpose))


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """For weight initialisation, which draws from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_for(seed, purpose))
        yield


class Upsampling(nn.ConvTranspose2d):
    """Doubles the size. On a CPU, a wide layer with channels-last weights is one of the engine's products and
    a fold, as torch's own convolution is slow for large weights on small maps."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, 4, 2, 1, bias=bias)

    def forward(self, maps: Tensor, output_size: list[int] | None = None) -> Tensor:
        weights = self.weight.permute(0, 2, 3, 1)
        wide = self.in_channels * self.out_channels >= WIDE_LAYER and self.bias is None
        in_float32 = multiplies_natively(maps) and not torch.is_autocast_enabled("cpu")
        if not (wide and in_float32 and weights.is_contiguous()):
            return super().forward(maps, output_size)
        count, _, height, width = maps.shape
        pixels = maps.permute(0, 2, 3, 1).flatten(0, 2)
        products = multiply(pixels[None], weights.flatten(1)[None], Options("torch"))
        patches = products.view(count, height * width, 16, -1).permute(0, 3, 2, 1).flatten(1, 2)
        return nn.functional.fold(patches, (2 * height, 2 * width), 4, padding=1, stride=2)


class ImageNetwork(nn.Module):
    """It maps codes and noise to N×C×H×W images in [−1, 1], and keeps its maps in its weights' format."""

    memory_format = torch.contiguous_format

    def use_channels_last(self) -> None:
        self.memory_format = torch.channels_last
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Generator(ImageNetwork):
    """DCGAN: a projection to at most 4×4, then 4×4 transposed convolutions that double the size."""

    def __init__(self, inputs: int, widths: Sequence[int], shape: Sequence[int]) -> None:
        super().__init__()
        self.height, self.width, channels = shape
        widths = list(widths)
        while max(shape[:2]) > 4 << max(len(widths), 3):
            widths.append(max(widths[-1] // 2, 8))
        self.start = (*(math.ceil(side / 2 ** len(widths)) for side in shape[:2]), widths[0])
        self.project = nn.Linear(inputs, math.prod(self.start), bias=False)
        layers: list[nn.Module] = []
        for wide, narrow in pairwise([*widths, channels]):
            last = len(layers) == 3 * (len(widths) - 1)
            layers += [nn.BatchNorm2d(wide), nn.ReLU(inplace=True), Upsampling(wide, narrow, bias=last)]
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor) -> Tensor:
        maps = self.project(inputs).unflatten(1, self.start).permute(0, 3, 1, 2)
        images = self.layers(maps.contiguous(memory_format=self.memory_format))
        return images[:, :, : self.height, : self.width].float().tanh()


def mlp(sizes: Sequence[int]) -> nn.Sequential:
    layers = [layer for wide, narrow in pairwise(sizes) for layer in (nn.Linear(wide, narrow), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Decoder(nn.Module):
    """The autoencoder's second half. It is kept as a yardstick for the generator."""

    def __init__(self, code_dim: int, widths: Sequence[int], shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.layers = mlp([code_dim, *reversed(widths), math.prod(shape)])

    def forward(self, codes: Tensor) -> Tensor:
        return self.layers(codes).tanh().unflatten(1, self.shape).permute(0, 3, 1, 2)
