"""One training iteration: our loop beside a plain one, on the same model and device."""

import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastmmd
from fastmmd_train._config import Config, resolve
from fastmmd_train._models import Generator, seeded
from fastmmd_train._ranks import Ranks
from fastmmd_train._state import Partition
from fastmmd_train._step import WARM_UP_STEPS, Step

from . import rivals
from .measure import now, peak_megabytes, seconds, summary

PHASES = ("generator", "loss", "backward", "optimiser")
BATCHES = 16
OURS, PLAIN, PLAIN_WITH_OUR_LOSS = "fastmmd_train", "plain loop", "plain loop with fastmmd.cmmd"


class PlainStep:
    """A careful loop from the paper: float32, default Adam, W cached, the loss read back each step."""

    def __init__(
        self, config: Config, images: Tensor, codes: Tensor, device: torch.device, our_loss: bool
    ) -> None:
        self.images = images.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        self.codes = codes
        self.device = device
        with seeded(config.seed, "generator"):
            self.generator = Generator(66, config.widths, images.shape[1:]).to(device)
        self.optimizer = torch.optim.Adam(self.generator.parameters(), 1e-3)
        self.weights = rivals.without_subnormals(rivals.cmmd_weights(self.codes.view(-1, 64, 64).to(device)))
        self.our_loss = our_loss

    def stage(self, step: int) -> None:
        self.batch = step % BATCHES
        self.x, self.y = (rows[64 * self.batch :][:64].to(self.device) for rows in (self.images, self.codes))

    def generate(self) -> Tensor:
        return self.generator(torch.cat([self.y, torch.rand(64, 2, device=self.device)], 1))

    def loss(self, x_gen: Tensor) -> Tensor:
        if not self.our_loss:
            return rivals.cached_cmmd(self.x.flatten(1), self.weights[self.batch], x_gen.flatten(1))
        return fastmmd.cmmd(self.x, None, x_gen, weights=self.weights[self.batch])

    def backward(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()

    def optimise(self) -> None:
        self.optimizer.step()

    def __call__(self, step: int) -> float:
        self.stage(step)
        self.backward(loss := self.loss(self.generate()))
        self.optimise()
        return loss.item()


def build(name: str, preset: str, device: torch.device, **switches: Any) -> Step | PlainStep:
    """A loop on smooth synthetic images that follow their codes, so that the loss has something to learn."""
    source = torch.Generator().manual_seed(0)
    codes = torch.randn(BATCHES * 64, 64, generator=source)
    smooth = torch.nn.functional.interpolate(codes[:, :48].view(-1, 3, 4, 4), 32, mode="bilinear")
    images = (127.5 + 127 * smooth.tanh()).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    config = resolve({"dataset": "cifar10", "preset": preset, **switches}, device)
    if name in (PLAIN, PLAIN_WITH_OUR_LOSS):
        return PlainStep(config, images, codes, device, our_loss=name == PLAIN_WITH_OUR_LOSS)
    return Step(config, images, Partition(codes, None, torch.arange(len(codes)).view(-1, 64)), Ranks(device))


def _phase_times(loop: Step | PlainStep, step: int, device: torch.device) -> list[float]:
    marks = [now(device)]
    loop.stage(step)
    x_gen = loop.generate()
    marks.append(now(device))
    loss = loop.loss(x_gen)
    marks.append(now(device))
    loop.backward(loss)
    marks.append(now(device))
    loop.optimise()
    return torch.tensor([*marks, now(device)], dtype=torch.float64).diff().tolist()


def compare_loops(preset: str, device: torch.device, rounds: int, switches: bool) -> list[dict[str, Any]]:
    """All loops are held at once and take turns, so that the machine's drift falls on them alike."""
    variants: dict[str, dict[str, Any]] = {OURS: {}, PLAIN_WITH_OUR_LOSS: {}, PLAIN: {}}
    variants |= switches_for(device) if switches else {}
    loops, megabytes = {}, {}

    def first_step(name: str) -> None:
        loops[name] = build(name, preset, device, **variants[name])
        loops[name](0)

    for name in variants:
        megabytes[name] = peak_megabytes(partial(first_step, name), device)
    phases, totals = defaultdict(list), defaultdict(list)
    for step in range(1, rounds + 1):
        for name, loop in loops.items():
            phases[name].append(_phase_times(loop, step, device))
            totals[name].append(sum(phases[name][-1]))
    if device.type == "cuda":  # The phases wait for the device; a real step does not, and may be a graph.
        totals.clear()
        for loop in loops.values():
            seconds(partial(loop, rounds), device, WARM_UP_STEPS + 1)
        for name, loop in [*loops.items()] * 5:
            totals[name].append(seconds(partial(loop, rounds), device, 4))
    return [
        {
            "preset": preset,
            "loop": name,
            **summary(totals[name]),
            "phases_ms": [1e3 * statistics.median(times) for times in zip(*phases[name], strict=True)],
            "megabytes": megabytes[name],
        }
        for name in variants
    ]


def switches_for(device: torch.device) -> dict[str, dict[str, Any]]:
    off: dict[str, dict[str, Any]] = {
        "--no-channels-last": {"channels_last": False},
        "--no-fused-adam": {"fused_adam": False},
    }
    if device.type == "cuda":
        off |= {
            "--amp off": {"amp": "off"},
            "--no-cuda-graph": {"cuda_graph": False},
            "--no-resident": {"resident": False},
        }
    return off


def loss_curves(preset: str, device: torch.device, steps: int) -> dict[str, float]:
    """The mean loss over the last quarter of a run, with each switch flipped; other seeds show the noise."""
    variants: dict[str, dict[str, Any]] = {"defaults": {}, "--seed 1": {"seed": 1}, "--seed 2": {"seed": 2}}
    variants |= switches_for(device) | (
        {} if device.type == "cuda" else {"--amp bfloat16": {"amp": "bfloat16"}}
    )
    means = {}
    for name, options in variants.items():
        loop = build(name, preset, device, **options)
        means[name] = statistics.fmean([float(loop(step)) for step in range(steps)][-max(1, steps // 4) :])
    return means
