"""One training step. It reads nothing back from the device, so a CUDA graph can replay it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ._config import Config
from ._models import seed_for, seeded
from ._ranks import Ranks
from ._recipes import recipe_for
from ._state import Learned, Partition

WARM_UP_STEPS = 3  # eager steps that compile the kernels and create Adam's state before a capture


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
    def __init__(
        self,
        config: Config,
        images: Tensor,
        partition: Partition,
        ranks: Ranks,
        learned: Learned | None = None,
    ) -> None:
        self.config, self.ranks, device = config, ranks, ranks.device
        self.loss = recipe_for(config)(config, images, partition, ranks)
        with seeded(config.seed, "generator"):
            self.generator = self.loss.network(config, partition, images.shape[1:]).to(device)
        if config.channels_last:
            self.generator.use_channels_last()
        self.average = copy.deepcopy(self.generator).requires_grad_(False) if config.average else None
        self.amp = amp_dtype(config.amp, device)
        cuda = device.type == "cuda"
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=self.amp == torch.float16)
        # Loss scaling reads its overflow flag on the host unless Adam is fused.
        reads_nothing = config.fused_adam or self.amp != torch.float16
        self.graphed = config.cuda_graph and cuda and ranks.count == 1 and reads_nothing
        rate = torch.tensor(config.learning_rate, device=device) if cuda else config.learning_rate
        betas, weights = (config.betas[0], config.betas[1]), self.generator.parameters()
        self.optimizer = torch.optim.Adam(weights, rate, betas, fused=config.fused_adam, capturable=cuda)
        if learned is not None:
            self._load(learned)
        self.model = DistributedDataParallel(self.generator) if ranks.count > 1 else self.generator
        # What changes between steps is written into tensors, which a graph reads in place.
        self.blend, self.value = torch.zeros((), device=device), torch.zeros((), device=device)
        self.generated = torch.empty(0)  # the last step's images
        self.draws, self.calls = torch.Generator(device), 0
        self.replay: Callable[[], None] | None = None

    def __call__(self, step: int, progress: float = 0.0) -> Tensor:
        """Take step number `step`, from 0. The loss returned is overwritten by the next call."""
        self.stage(step, progress)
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
        return self.value

    def stage(self, step: int, progress: float = 0.0) -> None:
        config, (settings,) = self.config, self.optimizer.param_groups
        self.loss.stage(step, self.draws.manual_seed(seed_for(config.seed, "step", step, self.ranks.rank)))
        rate = config.learning_rate * self.loss.learning_rate_share(progress)
        settings["lr"] = settings["lr"].fill_(rate) if isinstance(settings["lr"], Tensor) else rate
        if self.average is not None:  # The average forgets quickly at first, while the weights move fast.
            self.blend.fill_(max(1 - config.average, 20 / (step + 20)))

    def generate(self) -> Tensor:
        inputs = self.loss.inputs()
        with torch.autocast(inputs.device.type, self.amp, enabled=self.amp is not None, cache_enabled=False):
            return self.model(inputs)

    def backward(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()

    def optimise(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average is not None:
            current = self.generator.state_dict()
            for name, kept in self.average.state_dict().items():
                if kept.is_floating_point():
                    kept.lerp_(current[name], self.blend)

    def _update(self) -> None:
        # A step's shapes never change, so it pays to let cuDNN try its algorithms.
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            loss = self.loss(generated := self.generate())
            self.backward(loss)
        finally:
            torch.backends.cudnn.benchmark = before
        self.optimise()
        self.value.copy_(loss.detach())
        self.generated = generated.detach()

    def close(self) -> None:
        """Drop the parallel model. Freed after its process group, it can deadlock with Gloo's threads."""
        self.model = self.generator

    def learned(self) -> Learned:
        average = None if self.average is None else self.average.state_dict()
        moments = self.optimizer.state_dict()["state"]
        return Learned(self.generator.state_dict(), average, moments, self.scaler.state_dict())

    def _load(self, learned: Learned) -> None:
        self.generator.load_state_dict(learned.generator)
        if self.average is not None and learned.average is not None:
            self.average.load_state_dict(learned.average)
        # Adam's own settings come from the config, as they depend on the device.
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": learned.optimizer})
        if learned.scaler:
            self.scaler.load_state_dict(learned.scaler)
