"""The paper's recipe: CMMD, or plain MMD, on the pixels of fixed mini-batches."""

from functools import partial

import torch
from torch import Tensor

import fastmmd
from fastmmd._cli.toolkit import named_kernel
from fastmmd.kernels import Gaussian, Kernel

from .._config import Config
from .._datasets import to_float
from .._models import Generator, random_source
from .._ranks import Ranks
from .._state import Partition

SOLVE_ENTRIES = 1 << 24
MOST_PIXELS_BY_CLASS = 1024


class PaperLoss:
    def __init__(self, config: Config, images: Tensor, partition: Partition, ranks: Ranks) -> None:
        self.config, self.ranks, self.partition, device = config, ranks, partition, ranks.device
        self.batches, self.codes = partition.batches.to(device), partition.codes.to(device)
        kernel = named_kernel(config.kernel, config.sigmas or fastmmd.PAPER_SIGMAS)
        self.kernel = None if config.sigmas is None and isinstance(kernel, Gaussian) else kernel
        self.images = images.to(device) if config.resident else images
        self.weights = None if config.loss == "mmd" else self._solve()
        self.first_batch = to_float(images[partition.batches[0]].to(device))
        size = self.batches.shape[1]
        self.batch = self.batches.new_zeros(1)
        self.staged = images.new_empty((size, *images.shape[1:]), device=device)
        self.fresh_codes = self.codes.new_empty(size, self.codes.shape[1])
        self.noise = self.codes.new_empty(size, config.noise_dim)
        self.order, self.epoch = partition.batches[:, 0], -1

    @staticmethod
    def network(config: Config, partition: Partition, shape: tuple[int, ...]) -> Generator:
        return Generator(partition.codes.shape[1] + config.noise_dim, config.widths, shape)

    def _solve(self) -> Tensor:
        """W of every batch: one call, unless their number and size make that too large."""
        config, labels = self.config, self.partition.labels
        conditions = self.codes if labels is None else labels.to(self.codes.device)
        kernel = named_kernel(config.y_kernel, config.y_sigmas) if labels is None else None
        solve = partial(fastmmd.cmmd_weights, y_kernel=kernel, ridge=config.ridge, backend=config.backend)
        groups = self.batches.split(max(1, SOLVE_ENTRIES // self.batches.shape[1] ** 2))
        return torch.cat([solve(conditions[group], batch_dims=1) for group in groups])

    def stage(self, step: int, draws: torch.Generator) -> None:
        batches = self.partition.batches
        epoch, position = divmod(step * self.ranks.count + self.ranks.rank, len(batches))
        if epoch != self.epoch:
            source = random_source(self.config.seed, "order", epoch)
            self.order, self.epoch = torch.randperm(len(batches), generator=source), epoch
        batch = int(self.order[position])
        self.batch.fill_(batch)
        if not self.config.resident:
            self.staged.copy_(self.images[batches[batch]])
        self.noise.uniform_(generator=draws)
        if self.weights is None:
            self.fresh_codes.normal_(generator=draws)

    def inputs(self) -> Tensor:
        codes = self.fresh_codes if self.weights is None else self.codes[self.batches[self.batch][0]]
        return torch.cat([codes, self.noise], 1)

    def __call__(self, generated: Tensor) -> Tensor:
        x = to_float(self.images[self.batches[self.batch][0]] if self.config.resident else self.staged)
        return self.compare(x, generated, None if self.weights is None else self.weights[self.batch][0])

    def compare(self, x: Tensor, x_gen: Tensor, weights: Tensor | None) -> Tensor:
        return self.match(x.permute(0, 2, 3, 1), x_gen.permute(0, 2, 3, 1), weights, self.kernel)

    def match(self, x: Tensor, x_gen: Tensor, weights: Tensor | None, kernel: Kernel | None) -> Tensor:
        if weights is None:
            return fastmmd.mmd2(x, x_gen, kernel=kernel, backend=self.config.backend)
        return fastmmd.cmmd(x, None, x_gen, kernel=kernel, weights=weights, backend=self.config.backend)

    def learning_rate_share(self, progress: float) -> float:
        return 1.0

    def notes(self) -> list[str]:
        """How diagonal W is, and whether classes can describe these images."""
        notes = []
        if (weights := self.weights) is not None:
            mass = weights.abs().sum(dtype=torch.float64)
            share = max(0.0, 1 - (weights.diagonal(dim1=1, dim2=2).double().sum() / mass).item())
            verdict = ", so CMMD is in effect a loss on each image and its own sample" if share < 1e-3 else ""
            notes.append(f"W has {share:.2g} of its mass off the diagonal{verdict}")
        if self.partition.labels is not None and self.first_batch[0].numel() > MOST_PIXELS_BY_CLASS:
            notes.append(
                "warning: a class says too little about images of this size. A kernel on pixels takes "
                "static for variety, so the samples will be static around each class's mean; use --recipe "
                "sharp"
            )
        return notes
