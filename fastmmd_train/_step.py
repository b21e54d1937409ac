"""One training step. It reads nothing back from the device, so a CUDA graph can replay it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import fastmmd

from ._config import Config
from ._datasets import to_float
from ._models import Generator, random_source, seed_for, seeded
from ._objective import LOCAL_FEATURES, Objective
from ._ranks import Ranks

WARM_UP_STEPS = 3  # eager steps that compile the kernels and create Adam's state before a capture
SOLVE_ENTRIES = 1 << 24


def amp_dtype(setting: str, device: torch.device) -> torch.dtype | None:
    if setting == "auto" and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return None if setting in ("auto", "off") else getattr(torch, setting)


def capture(work: Callable[[], Any]) -> Callable[[], None]:
    """Record `work` without running it; the result replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def on_side_stream(work: Callable[[], Any]) -> None:
    """How work must be warmed up before a capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)


class Step:
    def __init__(self, config: Config, images: Tensor, state: dict[str, Any], ranks: Ranks) -> None:
        self.config, self.ranks, device = config, ranks, ranks.device
        self.host_batches = state["batches"]
        self.batches, self.codes = state["batches"].to(device), state["codes"].to(device)
        self.images = images.to(device) if config.resident else images
        self.weights = None if config.loss == "mmd" else self._solve(state["labels"])
        self.first_batch = to_float(images[self.host_batches[0]].to(device))
        self.objective = Objective(config, self.first_batch)

        with seeded(config.seed, "generator"):
            self.generator = Generator(
                self.codes.shape[1] + config.noise_dim, config.widths, images.shape[1:]
            )
        self.generator.to(device)
        if config.channels_last:
            self.generator.use_channels_last()
        self.average = copy.deepcopy(self.generator).requires_grad_(False) if config.average else None
        self.amp = amp_dtype(config.amp, device)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=self.amp == torch.float16)
        # Loss scaling reads its overflow flag on the host unless Adam is fused.
        capturable = (
            device.type == "cuda" and ranks.count == 1 and (config.fused_adam or self.amp != torch.float16)
        )
        self.graphed = config.cuda_graph and capturable
        self.optimizer = torch.optim.Adam(
            self.generator.parameters(),
            config.learning_rate,
            (config.betas[0], config.betas[1]),
            fused=config.fused_adam,
            capturable=device.type == "cuda",
        )
        if "generator" in state:
            self._load(state)
        self.model = DistributedDataParallel(self.generator) if ranks.count > 1 else self.generator

        # Everything that changes between steps is written into these, which a graph reads in place.
        size = self.batches.shape[1]
        self.batch = self.batches.new_zeros(1)
        self.staged = images.new_empty((size, *images.shape[1:]), device=device)
        self.fresh_codes = self.codes.new_empty(size, self.codes.shape[1])
        self.noise, self.picks = (
            self.codes.new_empty(size, config.noise_dim),
            self.codes.new_empty(LOCAL_FEATURES),
        )
        self.blend, self.loss = self.codes.new_zeros(()), self.codes.new_zeros(())
        self.draws = torch.Generator(device)
        self.order, self.epoch, self.calls = self.host_batches[:, 0], -1, 0
        self.replay: Callable[[], None] | None = None

    def _solve(self, labels: Tensor | None) -> Tensor:
        """W of every batch: one call, unless their number and size make that too large."""
        conditions = self.codes if labels is None else labels.to(self.codes.device)
        options: dict[str, Any] = {
            name: getattr(self.config, name) for name in ("y_sigmas", "ridge", "backend")
        }
        groups = self.batches.split(max(1, SOLVE_ENTRIES // self.batches.shape[1] ** 2))
        return torch.cat(
            [fastmmd.cmmd_weights(conditions[group], batch_dims=1, **options) for group in groups]
        )

    def __call__(self, step: int) -> Tensor:
        """Take step number `step`, from 0. The loss returned is overwritten by the next call."""
        self.stage(step)
        if self.graphed and self.calls == WARM_UP_STEPS:
            self.optimizer.zero_grad()
            self.replay = capture(self._update)
        if self.replay is not None:
            self.replay()
        elif self.graphed:
            on_side_stream(self._update)
        else:
            self._update()
        self.calls += 1
        return self.loss

    def stage(self, step: int) -> None:
        config = self.config
        epoch, place = divmod(step * self.ranks.count + self.ranks.rank, len(self.host_batches))
        if epoch != self.epoch:
            self.epoch, self.order = (
                epoch,
                torch.randperm(len(self.host_batches), generator=random_source(config.seed, "order", epoch)),
            )
        batch = int(self.order[place])
        self.batch.fill_(batch)
        if not config.resident:
            self.staged.copy_(self.images[self.host_batches[batch]])
        self.draws.manual_seed(seed_for(config.seed, "step", step, self.ranks.rank))
        self.noise.uniform_(generator=self.draws)
        if self.weights is None:
            self.fresh_codes.normal_(generator=self.draws)
        if self.objective.encoder is not None:
            self.picks.uniform_(generator=self.draws)
        if self.average is not None:  # The average forgets quickly at first, while the weights move fast.
            self.blend.fill_(max(1 - config.average, 20 / (step + 20)))

    def generate(self) -> Tensor:
        codes = self.fresh_codes if self.weights is None else self.codes[self.batches[self.batch][0]]
        with torch.autocast(codes.device.type, self.amp, enabled=self.amp is not None, cache_enabled=False):
            return self.model(torch.cat([codes, self.noise], 1))

    def score(self, x_gen: Tensor) -> Tensor:
        x = to_float(self.images[self.batches[self.batch][0]] if self.config.resident else self.staged)
        return self.objective(
            x, x_gen, None if self.weights is None else self.weights[self.batch][0], self.picks
        )

    def backward(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()

    def optimise(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average is not None:
            for kept, current in zip(
                self.average.state_dict().values(), self.generator.state_dict().values(), strict=True
            ):
                if kept.is_floating_point():
                    kept.lerp_(current, self.blend)

    def _update(self) -> None:
        loss = self.score(self.generate())
        self.backward(loss)
        self.optimise()
        self.loss.copy_(loss.detach())

    def close(self) -> None:
        """Drop the parallel model. Freed after its process group, it can deadlock with Gloo's threads."""
        self.model = self.generator

    def state(self) -> dict[str, Any]:
        return {
            "generator": self.generator.state_dict(),
            "average": self.average and self.average.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
        }

    def _load(self, state: dict[str, Any]) -> None:
        self.generator.load_state_dict(state["generator"])
        if self.average is not None:
            self.average.load_state_dict(state["average"])
        # Adam's own settings come from the config, as they depend on the device.
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
