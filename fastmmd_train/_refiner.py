"""The generator of the sharp recipe: a U-Net that turns a Gaussian sketch into a picture."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, leaky_relu

from ._datasets import to_float

SKETCH_SIDE, FITTED_IMAGES = 32, 20_000
MOST_OWN_COVARIANCES = 64  # More classes share one.
HEADROOM = 1.05  # lets tanh reach black and white


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    # Not batch normalisation: a batch holds only a few classes.
    norm = nn.GroupNorm(math.gcd(outputs, 4), outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm, nn.LeakyReLU(0.2, True))


class Refiner(nn.Module):
    """A sketch comes from a Gaussian fitted to its class's pixels, so samples vary from the start."""

    mean: Tensor
    basis: Tensor
    centres: Tensor
    factors: Tensor

    def __init__(self, classes: int, rank: int, widths: Sequence[int], shape: Sequence[int]) -> None:
        super().__init__()
        self.size, channels = tuple(shape[:2]), shape[2]
        self.sketch_size = min(shape[0], SKETCH_SIDE), min(shape[1], SKETCH_SIDE)
        self.sketch_shape = (channels, *self.sketch_size)
        for name, sizes in {
            "mean": (math.prod(self.sketch_shape),),
            "basis": (rank, math.prod(self.sketch_shape)),
            "centres": (classes, rank),
            "factors": (classes if classes <= MOST_OWN_COVARIANCES else 1, rank, rank),
        }.items():
            self.register_buffer(name, torch.zeros(sizes))
        deep, middle, fine = widths[0], widths[len(widths) // 2], widths[-1]
        self.down = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(channels, fine, 3, 2, 1), nn.LeakyReLU(0.2, True)),
                _layer(fine, middle, 2),
                _layer(middle, deep, 2),
            ]
        )
        self.class_maps = nn.Parameter(0.3 * torch.randn(classes, deep * 16))
        self.up = nn.ModuleList([
            _layer(deep, middle),
            nn.Sequential(_layer(middle, middle), _layer(middle, fine)),
            nn.Sequential(_layer(fine, fine), _layer(fine, fine),
            nn.Conv2d(fine, max(8, fine // 4), 3, 1, 1)),
        ])  # fmt: skip
        self.last = nn.Conv2d(max(8, fine // 4), channels, 3, 1, 1, padding_mode="replicate")
        self.last.weight.data *= 0.1
        self.memory_format = torch.contiguous_format

    def use_channels_last(self) -> None:
        self.memory_format = torch.channels_last
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def fit_sketches(self, images: Tensor, labels: Tensor) -> None:
        order = torch.randperm(len(images))[:FITTED_IMAGES]
        rows = torch.cat(
            [
                adaptive_avg_pool2d(to_float(images[part]), self.sketch_size).flatten(1)
                for part in order.split(512)
            ]
        )
        rows -= self.mean.copy_(rows.mean(0))
        rank = min(len(self.basis), *rows.shape)
        self.basis[:rank] = torch.pca_lowrank(rows[: FITTED_IMAGES // 2], rank, center=False, niter=1)[2].T
        coordinates, labels = (rows @ self.basis.T).double(), labels[order]
        pooled = coordinates.T @ coordinates / len(rows) + 1e-6 * torch.eye(len(self.basis))
        self.factors[:] = torch.linalg.cholesky(pooled).T
        for label in labels.unique():
            own = coordinates[labels == label]
            own -= self.centres[label].copy_(own.mean(0))
            if len(self.factors) > 1:  # A small class borrows its spread from the whole set.
                self.factors[label] = torch.linalg.cholesky((own.T @ own + 16 * pooled) / (len(own) + 16)).T

    def _sketch(self, classes: Tensor, noise: Tensor) -> Tensor:
        with torch.autocast(noise.device.type, enabled=False):
            spread = torch.special.ndtri(noise.clamp(1e-5, 1 - 1e-5)) @ self.factors
            coordinates = classes @ self.centres + (classes.T.unsqueeze(2) * spread).sum(0)
            sketch = (coordinates @ self.basis + self.mean).unflatten(1, self.sketch_shape)
            return interpolate(sketch, self.size, mode="bilinear").contiguous(
                memory_format=self.memory_format
            )

    def forward(self, inputs: Tensor) -> Tensor:
        codes, noise = inputs.tensor_split([len(self.centres)], 1)
        classes = codes / 3
        levels = [self._sketch(classes, noise)]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        maps = interpolate(
            (classes @ self.class_maps).view(len(inputs), 4, 4, -1).permute(0, 3, 1, 2), levels[-1].shape[2:]
        )
        for layer in self.up:
            maps = layer(maps + levels.pop())
            # Transposed convolutions would leave a chequered pattern, to which the encoder is half blind.
            maps = interpolate(maps, levels[-1].shape[2:], mode="nearest" if len(levels) > 1 else "bilinear")
        images = HEADROOM * (levels[0] + self.last(leaky_relu(maps, 0.2))).float().tanh()
        return images if self.training else images.clamp(-1, 1)  # A clamped pixel would get no gradient.
