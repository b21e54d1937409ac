"""Images from a run folder, which needs neither its data nor the device that trained it."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from tqdm import tqdm

from fastmmd._cli.toolkit import pick_device

from ._config import resumed, seed_number
from ._datasets import to_bytes
from ._models import Decoder, random_source
from ._recipes import recipe_for
from ._run_folder import load_checkpoint
from ._state import Checkpoint, Weights

BATCH = 64
MOST_SAMPLES, MOST_BYTES = 1_000_000, 8 << 30
Label = str | int | None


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
        self.config = config = resumed(state.config, {})
        self.fingerprint, self.shape, self.step = state.data, state.data["shape"][1:], state.step
        self.codes, self.labels, self.device = state.partition.codes, state.partition.labels, device
        build = partial(recipe_for(config).network, config, state.partition, self.shape)
        self.generator = generator or _loaded(build, state.learned.average or state.learned.generator, device)
        weights = None if generator else state.partition.decoder
        decoder = partial(Decoder, self.codes.shape[1], config.vae_widths, self.shape)
        self.decoder = _loaded(decoder, weights, device) if weights else None

    @staticmethod
    def open(folder: Path, device: str | None) -> "Sampler":
        return Sampler(load_checkpoint(folder), None, pick_device(device))

    def draw(self, count: int, bandwidth: float | None, seed: int, label: Label = None) -> Draw:
        """Codes from the KDE. One seed picks the same training codes and offsets at every bandwidth."""
        bandwidth = self.config.bandwidth if bandwidth is None else bandwidth
        if not 0 <= bandwidth < math.inf:
            raise ValueError(f"--bandwidth must be zero or more, and finite, got {bandwidth}")
        if not 1 <= count <= (most := min(MOST_SAMPLES, MOST_BYTES // math.prod(self.shape))):
            raise ValueError(f"--count must be from 1 to {most:,}, got {count}; draw more with other seeds")
        source = random_source(seed, "sample")
        candidates = self._candidates(label)
        # Without replacement while codes last: repeats would lower every diversity score at small h.
        rounds = [torch.randperm(len(candidates), generator=source) for _ in range(0, count, len(candidates))]
        sources = candidates[torch.cat(rounds)[:count]]
        offsets = torch.randn(count, self.codes.shape[1], generator=source)
        noise = torch.rand(count, self.config.noise_dim, generator=source)
        if self.config.loss == "mmd":
            return Draw(offsets, noise, None)
        return Draw(self.codes[sources] + bandwidth * offsets, noise, sources)

    def _candidates(self, label: Label) -> Tensor:
        if label is None:
            return torch.arange(len(self.codes))
        if self.labels is None:
            raise ValueError("--label needs a run trained with --partition labels or kmeans")
        classes = list(self.fingerprint["classes"]) or [str(index) for index in range(self.codes.shape[1])]
        if str(label) not in classes:
            raise ValueError(f"--label {label} is not a class of this run; it has {', '.join(classes[:40])}")
        return (self.labels == classes.index(str(label))).nonzero()[:, 0]

    @torch.no_grad()
    def render(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        batches = tqdm(torch.cat(inputs, 1).split(BATCH), "sampling", leave=False, delay=2, unit_scale=BATCH)
        return torch.cat([to_bytes(network(batch.to(self.device))).cpu() for batch in batches])

    def sample(
        self, count: int, bandwidth: float | None = None, seed: int = 0, label: Label = None
    ) -> Tensor:
        codes, noise, _ = self.draw(count, bandwidth, seed, label)
        return self.render(self.generator, codes, noise)


def load_generator(run: str | Path, device: str = "cpu") -> nn.Module:
    """A run's generator, as a plain module in eval mode.

    Args:
        run: A run folder.
        device: Where to put it.

    Returns:
        A module that maps (N, code_dim + noise_dim) inputs to N×C×H×W images in [−1, 1]. An input is a code,
        then `noise_dim` uniform numbers in [0, 1). Its `codes` holds the code of each training image, and
        sampling adds `bandwidth` times Gaussian noise to one of them.

    Raises:
        FileNotFoundError, ValueError: For a missing or damaged checkpoint, or an argument that is unsuited.

    Example:
        >>> generator = fastmmd_train.load_generator(run)
        >>> generator(torch.cat([generator.codes[:4], torch.rand(4, generator.noise_dim)], 1)).shape
        torch.Size([4, 1, 8, 8])
    """
    sampler = Sampler.open(Path(run), device)
    network, config = sampler.generator, sampler.config
    network.register_buffer("codes", sampler.codes.to(sampler.device), persistent=False)
    bandwidth = 1.0 if config.loss == "mmd" else config.bandwidth  # Plain GMMN has one code, which is 0.
    vars(network).update(code_dim=sampler.codes.shape[1], noise_dim=config.noise_dim, bandwidth=bandwidth)
    return network


def sample(
    run: str | Path,
    count: int = 64,
    *,
    bandwidth: float | None = None,
    seed: int | Generator = 0,
    label: str | int | None = None,
    device: str | None = None,
) -> Tensor:
    """Draw images from a run.

    Args:
        run: A run folder.
        count: How many.
        bandwidth: Of the Gaussian KDE over the training codes; by default the run's.
        seed: An integer or a `torch.Generator`.
        label: A class to draw, for a run that was partitioned by labels or by k-means.
        device: Where the generator runs; by default a GPU if there is one.

    Returns:
        uint8 N×H×W×C images.

    Raises:
        FileNotFoundError, ValueError: For a missing or damaged checkpoint, or an argument that is unsuited.

    Example:
        >>> fastmmd_train.sample(run, 4).shape
        torch.Size([4, 8, 8, 1])
    """
    return Sampler.open(Path(run), device).sample(count, bandwidth, seed_number(seed), label)


def interpolate(
    run: str | Path,
    *,
    dimension: int | None = None,
    frames: int = 10,
    seed: int | Generator = 0,
    device: str | None = None,
) -> Tensor:
    """Four sweeps of one code dimension over [−3, 3], and then four paths between codes.

    Args:
        run: A run folder.
        dimension: The one to sweep; by default the four that change the image most.
        frames: How many images in each row.
        seed, device: See `sample`.

    Returns:
        uint8 8×frames×H×W×C images.

    Raises:
        FileNotFoundError, ValueError: For a missing or damaged checkpoint, or an argument that is unsuited.

    Example:
        >>> fastmmd_train.interpolate(run, frames=3).shape
        torch.Size([8, 3, 8, 8, 1])
    """
    sampler = Sampler.open(Path(run), device)
    if dimension is not None and not 0 <= dimension < sampler.codes.shape[1]:
        raise ValueError(f"--dimension must be from 0 to {sampler.codes.shape[1] - 1}, got {dimension}")
    if not 2 <= frames <= 256:
        raise ValueError(f"--frames must be from 2 to 256, got {frames}")
    codes, noise, _ = sampler.draw(12, 0.0, seed_number(seed))
    sweeps = codes[:4, None].repeat(1, frames, 1)
    chosen = _liveliest(sampler, codes[0], noise[0]) if dimension is None else [dimension]
    for row in range(4):
        sweeps[row, :, chosen[row % len(chosen)]] = torch.linspace(-3, 3, frames)
    paths = torch.lerp(codes[4:8, None], codes[8:, None], torch.linspace(0, 1, frames)[:, None])
    inputs = torch.cat([sweeps, paths]).flatten(0, 1), noise[:8].repeat_interleave(frames, 0)
    return sampler.render(sampler.generator, *inputs).unflatten(0, (8, frames))


def _liveliest(sampler: Sampler, code: Tensor, noise: Tensor) -> list[int]:
    """The dimensions that change the image most; a VAE leaves some unused."""
    moved = torch.cat([code + sign * torch.eye(len(code)) for sign in (-2, 2)])
    low, high = sampler.render(sampler.generator, moved, noise.expand(len(moved), -1)).float().chunk(2)
    return (high - low).flatten(1).norm(dim=1).argsort(descending=True)[:4].tolist()
