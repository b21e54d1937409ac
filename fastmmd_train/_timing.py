"""What a run says at its end: the time of an iteration, the loss's share of it, and the paper's figure."""

import statistics
import time
from collections.abc import Callable

import torch

from fastmmd._machine import device_name

from ._step import Step, capture, on_side_stream

PAPER_SECONDS, PAPER_DEVICE = 0.25, "an RTX 2080 Ti"
MOST_REPEATS, REPEAT_SECONDS = 15, 0.2


def timing_lines(step: Step, seconds_per_step: list[float]) -> list[str]:
    """For the steps that were just taken: those before a resume may be another machine's."""
    config, ranks = step.config, step.ranks
    iteration, loss = statistics.median(seconds_per_step), loss_seconds(step)
    millions = sum(parameter.numel() for parameter in step.generator.parameters()) / 1e6
    hardware = f"{device_name(ranks.device)}{f' × {ranks.count} processes' * (ranks.count > 1)}"
    return [
        f"{1000 * iteration:,.1f} ms per iteration (median of {len(seconds_per_step):,}) on {hardware}, for "
        f"preset {config.preset}, recipe {config.recipe}: {millions:.3g} M parameters, batches of "
        f"{config.batch_size}",
        f"the loss and its gradient, timed alone, take {1000 * loss:,.2f} ms: "
        f"{100 * loss / iteration:.3g}% of an iteration",
        f'the paper: {PAPER_SECONDS} s per iteration on {PAPER_DEVICE}, for a "4,300 MB" model, '
        + (
            "of which preset paper is our reconstruction"
            if config.preset == "paper"
            else "which only --preset paper may be compared with"
        ),
    ]


def loss_seconds(step: Step) -> float:
    """On the last step's images, in a CUDA graph if the step was in one. A clock inside the step would have
    to wait for the device."""

    def differentiate() -> None:
        generated = step.generated.detach().requires_grad_()
        torch.autograd.grad(step.score(generated), generated)

    def now() -> float:
        if step.ranks.device.type == "cuda":
            torch.cuda.synchronize(step.ranks.device)
        return time.perf_counter()

    work: Callable[[], None] = differentiate
    if step.replay is not None:
        on_side_stream(differentiate)
        work = capture(differentiate)
    times: list[float] = []
    while len(times) < MOST_REPEATS and sum(times) < REPEAT_SECONDS:
        began = now()
        work()
        times.append(now() - began)
    return statistics.median(times)
