"""Images from a run folder, which needs neither its data nor the device that trained it."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from fastmmd._cli.toolkit import pick_device

from ._config import resumed
from ._datasets import to_bytes
from ._models import Decoder, random_source
from ._recipes import recipe_for
from ._run_folder import load_checkpoint
from ._state import Checkpoint, Weights

BATCH = 64
MOST_SAMPLES, MOST_BYTES = 1_000_000, 8 << 30


class Draw(NamedTuple):
    codes: Tensor
    noise: Tensor
    sources: Tensor | None  # the training image behind each code


def _loaded(build: Callable[[], nn.Module], weights: Weights, device: torch.device) -> nn.Module:
    with torch.device("meta"):  # Nothing is initialised, so the caller's random state is left alone.
        network = build()
    network.load_state_dict(weights, assign=True)
    return network.to(device).eval()


class Sampler:
    def __init__(self, state: Checkpoint, generator: nn.Module | None, device: torch.device) -> None:
        """Without a `generator`, the checkpoint's is loaded."""
        self.config = resumed(state.config, {})
        self.facts = state.data
        self.step = state.step
        self.device = device
        self.codes = state.partition.codes
        self.labels = state.partition.labels
        self.shape = state.data["shape"][1:]
        config, width, self.decoder = self.config, self.codes.shape[1], None
        if generator is None:
            build = partial(recipe_for(config).network, config, state.partition, self.shape)
            generator = _loaded(build, state.learned.average or state.learned.generator, device)
            if weights := state.partition.decoder:
                self.decoder = _loaded(
                    partial(Decoder, width, config.vae_widths, self.shape), weights, device
                )
        self.generator = generator

    @staticmethod
    def open(folder: Path, device: str | None) -> "Sampler":
        return Sampler(load_checkpoint(folder), None, pick_device(device))

    def draw(self, count: int, bandwidth: float | None, seed: int, label: str | int | None = None) -> Draw:
        """Codes from the KDE. One seed picks the same training codes and offsets at every bandwidth."""
        bandwidth = self.config.bandwidth if bandwidth is None else bandwidth
        if not 0 <= bandwidth < math.inf:
            raise ValueError(f"--bandwidth must be zero or more, and finite, got {bandwidth}")
        if not 1 <= count <= (most := min(MOST_SAMPLES, MOST_BYTES // math.prod(self.shape))):
            raise ValueError(f"--count must be from 1 to {most:,}, got {count}; draw more with other seeds")
        source = random_source(seed, "sample")
        candidates = self._candidates(label)
        # Without replacement while codes last: repeats would lower every diversity score at small h.
        rounds = [
            torch.randperm(len(candidates), generator=source)
            for _ in range(math.ceil(count / len(candidates)))
        ]
        sources = candidates[torch.cat(rounds)[:count]]
        offsets = torch.randn(count, self.codes.shape[1], generator=source)
        noise = torch.rand(count, self.config.noise_dim, generator=source)
        if self.config.loss == "mmd":
            return Draw(offsets, noise, None)
        return Draw(self.codes[sources] + bandwidth * offsets, noise, sources)

    def _candidates(self, label: str | int | None) -> Tensor:
        if label is None:
            return torch.arange(len(self.codes))
        if self.labels is None:
            raise ValueError("--label needs a run trained with --partition labels or kmeans")
        classes = list(self.facts["classes"]) or [str(index) for index in range(self.codes.shape[1])]
        if str(label) not in classes:
            raise ValueError(f"--label {label} is not a class of this run; it has {', '.join(classes[:40])}")
        return (self.labels == classes.index(str(label))).nonzero()[:, 0]

    @torch.no_grad()
    def render(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        batches = tqdm(
            torch.cat(inputs, 1).split(BATCH), desc="sampling", leave=False, delay=2, unit_scale=BATCH
        )
        return torch.cat([to_bytes(network(batch.to(self.device))).cpu() for batch in batches])

    def sample(self, count: int, bandwidth: float | None, seed: int, label: str | int | None) -> Tensor:
        codes, noise, _ = self.draw(count, bandwidth, seed, label)
        return self.render(self.generator, codes, noise)

    def interpolate(self, dimension: int | None, frames: int, seed: int) -> Tensor:
        width = self.codes.shape[1]
        if dimension is not None and not 0 <= dimension < width:
            raise ValueError(f"--dimension must be from 0 to {width - 1}, got {dimension}")
        if not 2 <= frames <= 256:
            raise ValueError(f"--frames must be from 2 to 256, got {frames}")
        codes, noise, _ = self.draw(12, 0.0, seed)
        sweeps = codes[:4, None].repeat(1, frames, 1)
        chosen = self._liveliest(codes[0], noise[0]) if dimension is None else [dimension]
        for row in range(4):
            sweeps[row, :, chosen[row % len(chosen)]] = torch.linspace(-3, 3, frames)
        paths = torch.lerp(codes[4:8, None], codes[8:, None], torch.linspace(0, 1, frames)[:, None])
        every = torch.cat([sweeps, paths]).flatten(0, 1)
        return self.render(self.generator, every, noise[:8].repeat_interleave(frames, 0)).unflatten(
            0, (8, frames)
        )

    def _liveliest(self, code: Tensor, noise: Tensor) -> list[int]:
        """The dimensions that change the image most; a VAE leaves some unused."""
        moved = torch.cat([code + sign * torch.eye(len(code)) for sign in (-2, 2)])
        low, high = self.render(self.generator, moved, noise.expand(len(moved), -1)).float().chunk(2)
        return (high - low).flatten(1).norm(dim=1).argsort(descending=True)[:4].tolist()
