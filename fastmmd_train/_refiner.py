"""The generator of the sharp recipe: a U-Net that turns a sketch from a mixture into a picture."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, leaky_relu

from ._mixture import sketch_size
from ._models import ImageNetwork
from ._state import Mixture

FULL_SIZE_CHANNELS, MODE_SIDE = 16, 4
MIXTURE_BUFFERS = ("modes", "class_sizes", "means", "axes")


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    norm = nn.GroupNorm(math.gcd(outputs, 4), outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm, nn.LeakyReLU(0.2, True))


class Refiner(ImageNetwork):
    """The first noise number picks one of the class's modes, and the others a point on that mode's axes."""

    modes: Tensor
    class_sizes: Tensor
    means: Tensor
    axes: Tensor
    _ddp_params_and_buffers_to_ignore = MIXTURE_BUFFERS  # or DDP would send them at every step

    def __init__(self, mixture: Mixture | None, widths: Sequence[int], shape: Sequence[int]) -> None:
        """Without a `mixture`, it serves only to count its weights."""
        super().__init__()
        self.size, channels = tuple(shape[:2]), shape[2]
        self.sketch_shape = (channels, *sketch_size(shape[0], shape[1]))
        for name in MIXTURE_BUFFERS:  # The checkpoint holds them once, elsewhere.
            self.register_buffer(name, mixture[name] if mixture else None, persistent=False)  # type: ignore[literal-required]
        deep, middle, fine = widths[0], widths[len(widths) // 2], widths[-1]
        first = nn.Sequential(nn.Conv2d(channels, fine, 3, 2, 1), nn.LeakyReLU(0.2, True))
        self.down = nn.ModuleList([first, _layer(fine, middle, 2), _layer(middle, deep, 2)])
        modes, full = len(self.means) if mixture else 1, max(FULL_SIZE_CHANNELS, fine // 2)
        self.mode_maps = nn.Parameter(0.3 * torch.randn(modes, deep * MODE_SIDE**2))
        self.up = nn.ModuleList(
            [_layer(deep, middle), nn.Sequential(_layer(middle, middle), _layer(middle, fine))]
        )
        self.up.append(nn.Sequential(_layer(fine, fine), _layer(fine, fine), nn.Conv2d(fine, full, 1)))
        # A path at full size lets it wipe the sketch's ghosts, which are finer than the U-Net's maps.
        self.near, self.last = nn.Conv2d(channels, full, 3, 1, 1), nn.Conv2d(full, channels, 3, 1, 1)
        self.last.weight.data *= 0.1

    def _start(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Sketches and their modes' maps. A code between two classes blends them."""
        count = len(self.class_sizes)
        codes, pick, noise = inputs.float().tensor_split([count, count + 1], 1)
        shares, classes = (codes / 3).topk(min(2, count))
        sizes, ends = self.class_sizes[classes], self.class_sizes.cumsum(0)[classes]
        modes = self.modes[ends - sizes + (pick.clamp(min=0) * sizes).long().minimum(sizes - 1)]
        with torch.autocast(inputs.device.type, enabled=False):
            coordinates = torch.special.ndtri(noise.clamp(1e-5, 1 - 1e-5))[:, None, None]
            sketches = self.means[modes] + (coordinates @ self.axes[modes].float())[:, :, 0]
        maps = self.mode_maps.index_select(0, modes.flatten()).unflatten(0, modes.shape)
        sketches, maps = ((shares.unsqueeze(2) * pair).sum(1) for pair in (sketches, maps))
        sketches = interpolate(sketches.unflatten(1, self.sketch_shape), self.size, mode="bilinear")
        maps = maps.unflatten(1, (MODE_SIDE, MODE_SIDE, -1)).permute(0, 3, 1, 2)
        return sketches.contiguous(memory_format=self.memory_format), maps

    def forward(self, inputs: Tensor) -> Tensor:
        sketches, maps = self._start(inputs)
        levels = [sketches]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        maps = interpolate(maps, levels[-1].shape[2:])
        for layer in self.up:
            maps = layer(maps + levels.pop())
            # Transposed convolutions would leave a chequered pattern, to which the encoder is half blind.
            maps = interpolate(maps, levels[-1].shape[2:], mode="nearest" if len(levels) > 1 else "bilinear")
        images = sketches + self.last(leaky_relu(maps + 3 * self.near(sketches), 0.2))
        return images if self.training else images.clamp(-1, 1)  # A saturated pixel would get no gradient.
