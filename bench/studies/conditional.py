"""Whether `cmmd` learns the spread of p(x | y), from one draw for each condition and from two."""

import argparse
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastmmd

from ..report import table
from .common import arguments, write_report

LOSSES = {"one draw": 1, "two draws": 2}
TARGETS, COLUMNS, BATCH, NOISE = ("heteroscedastic", "two-peaked"), (1, 16), 64, 4
PROBES = torch.linspace(-1.5, 1.5, 7)


def real_samples(target: str, y: Tensor) -> Tensor:
    """They depend on the first column alone."""
    y = y[:, :1]
    if target == "heteroscedastic":
        return torch.sin(2 * y) + (0.3 + 0.1 * y) * torch.randn_like(y)
    return y / 2 + (0.6 + 0.15 * y) * torch.randn_like(y).sign() + 0.1 * torch.randn_like(y)


def learned_spread(target: str, columns: int, draws: int, steps: int) -> Tensor:
    network = nn.Sequential(
        nn.Linear(columns + NOISE, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
    )

    def generate(y: Tensor) -> Tensor:
        return network(torch.cat([y, torch.randn(*y.shape[:-1], NOISE)], -1))

    optimizer = torch.optim.Adam(network.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        y = 4 * torch.rand(BATCH, columns) - 2
        optimizer.zero_grad()
        fastmmd.cmmd(real_samples(target, y), y, generate(y.expand(draws, -1, -1))).backward()
        optimizer.step()
        schedule.step()
    conditions = 4 * torch.rand(len(PROBES), 20, columns) - 2
    conditions[:, :, 0] = PROBES[:, None]
    return (
        generate(conditions.flatten(0, 1).repeat(200, 1)).detach().view(200, len(PROBES), 20).std(0).mean(1)
    )


def sections(args: argparse.Namespace) -> Iterator[str]:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    rows = {name: [name] for name in LOSSES}
    settings = [(target, columns) for columns in COLUMNS for target in TARGETS]
    titles = [f"{target}, {columns} column{'s' * (columns > 1)}" for target, columns in settings]
    for axes, (target, columns), title in zip(
        figure.subplots(1, 4, sharey=True), settings, titles, strict=True
    ):
        truth = real_samples(target, PROBES.repeat(100_000)[:, None]).view(-1, len(PROBES)).std(0)
        axes.plot(PROBES, truth, "k--", label="true spread", zorder=3)
        for index, (name, draws) in enumerate(LOSSES.items()):
            spreads = torch.stack(
                [learned_spread(target, columns, draws, args.steps) for _ in range(args.seeds)]
            )
            axes.plot(PROBES, spreads.T, color=f"C{1 - index}", alpha=0.7)[0].set_label(name)
            ratios = (spreads / truth).mean(1)
            rows[name].append(f"{ratios.mean():.2f} ({ratios.min():.2f}–{ratios.max():.2f})")
        axes.set(title=title, xlabel="first column of y")
    figure.axes[0].set_ylabel("deviation of x given y")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(args.out / "conditional.png", dpi=80)
    yield (
        f"Learned over true spread after {args.steps:,} steps: the mean of {args.seeds} "
        f"seeds, and their range."
    )
    yield table(["loss", *titles], rows.values())


def main(argv: list[str] | None = None) -> None:
    parser = arguments("conditional", __doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=4)
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
