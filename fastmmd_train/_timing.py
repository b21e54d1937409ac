"""What a run says at its end: the time of an iteration, the loss's share of it, and the paper's figure."""

import statistics

import torch

from fastmmd._cli.toolkit import device_name, milliseconds

from ._step import Step, capture, on_side_stream

PAPER_SECONDS, PAPER_DEVICE = 0.25, "an RTX 2080 Ti"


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
        f'the paper: {PAPER_SECONDS} s per iteration on {PAPER_DEVICE}, for a "4,300 MB" model, of which '
        "only --preset paper is our reconstruction, and may be compared with it",
    ]


def loss_seconds(step: Step) -> float:
    """On the last step's images, as a clock inside the step would have to wait for the device."""

    def differentiate() -> None:
        generated = step.generated.detach().requires_grad_()
        torch.autograd.grad(step.loss(generated), generated)

    if step.replay is not None:
        on_side_stream(differentiate)
    work = capture(differentiate) if step.replay else differentiate
    return milliseconds(work, step.ranks.device, seconds=0.1) / 1000
