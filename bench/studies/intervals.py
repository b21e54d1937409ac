"""How often the 90% intervals that `cmmd` learns hold the truth, on real regression tables."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from sklearn.datasets import load_diabetes
from torch import Tensor, nn

import fastmmd

from ..report import table
from .common import arguments, write_report

BATCH, NOISE, FOLDS, SAMPLES = 64, 4, 5, 400


def forecasts(x: Tensor, y: Tensor, unseen: Tensor, draws: int, epochs: int) -> Tensor:
    """(SAMPLES, rows, 1): for the `unseen` conditions, from a generator that was trained on (x, y)."""
    network = nn.Sequential(
        nn.Linear(y.shape[1] + NOISE, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
    )

    def generate(conditions: Tensor, count: int) -> Tensor:
        noise = torch.randn(count, len(conditions), NOISE)
        return network(torch.cat([conditions.expand(count, -1, -1), noise], 2))

    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    optimizer = torch.optim.Adam(network.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        fastmmd.cmmd(x[rows], y[rows], generate(y[rows], draws)).backward()
        optimizer.step()
        schedule.step()
    return generate(unseen, SAMPLES).detach()


def coverage_and_crps(columns: Tensor, draws: int, epochs: int) -> tuple[float, float]:
    """Of the first column given the others, over all rows, each held out once. The CRPS is over that of a
    forecast that ignores the conditions."""
    folds, covered, scores, baseline = torch.randperm(len(columns)) % FOLDS, [], [], []
    for fold in range(FOLDS):
        seen = folds != fold
        scaled = (columns - columns[seen].mean(0)) / columns[seen].std(0)
        x, y = scaled[:, :1], scaled[:, 1:]
        samples, truth = forecasts(x[seen], y[seen], y[~seen], draws, epochs), x[~seen]
        low, high = samples.quantile(torch.tensor([0.05, 0.95]), 0)
        covered.append((low <= truth) & (truth <= high))
        scores.append(fastmmd.kernel_score(truth, samples))
        baseline.append(
            fastmmd.kernel_score(truth, x[seen][torch.randint(int(seen.sum()), samples.shape[:2])])
        )
    return torch.cat(covered).float().mean().item(), (
        torch.cat(scores).sum() / torch.cat(baseline).sum()
    ).item()


def sections(args: argparse.Namespace) -> Iterator[str]:
    diabetes = load_diabetes(as_frame=True)
    frames = {"diabetes": diabetes.frame[["target", *diabetes.feature_names]]}
    for path, *columns in args.table:
        frames[Path(path).stem] = pd.read_csv(path, usecols=columns)[columns]
    rows = []
    for name, frame in frames.items():
        numbers = torch.tensor(frame.apply(pd.to_numeric, errors="coerce").dropna().to_numpy("float32"))
        results = [coverage_and_crps(numbers, draws, args.epochs) for draws in (1, 2)]
        cells = [f"{coverage:.1%}, {crps:.2f}" for coverage, crps in results]
        rows.append([name, f"{len(numbers):,}", numbers.shape[1] - 1, *cells])
    yield f"Coverage of 90% intervals, and CRPS over that of the marginal, after {args.epochs} epochs."
    yield table(["table", "rows", "conditions", "one draw", "two draws"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = arguments("intervals", __doc__)
    parser.add_argument(
        "--table",
        nargs="+",
        action="append",
        default=[],
        metavar="NAME",
        help="a CSV file, its target column and its columns of conditions; beside scikit-learn's diabetes",
    )
    parser.add_argument("--epochs", type=int, default=30)
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
