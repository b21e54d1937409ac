"""What the studies share: their arguments, their data and their report."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fastmmd._cli.toolkit import pick_device
from fastmmd_train import Config
from fastmmd_train._datasets import load_dataset

from ..measure import environment


def arguments(name: str, description: str | None, *datasets: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m bench.studies.{name}", description=description)
    for dataset in datasets:
        parser.add_argument(
            f"--{dataset}", metavar="PATH", help="as the trainer's --data (default: download)"
        )
    parser.add_argument("--out", type=Path, default=Path("runs") / name)
    return parser


def labelled_pixels(dataset: str, data: str | None) -> tuple[Tensor, Tensor]:
    """The training images as shuffled rows in [−1, 1], and their labels."""
    loaded = load_dataset(Config(dataset=dataset, data=data, partition="labels"))  # type: ignore[arg-type]
    assert loaded.labels is not None
    order = torch.randperm(len(loaded.images), generator=torch.Generator().manual_seed(0))
    return loaded.images[order].flatten(1) / 127.5 - 1, loaded.labels[order]


def write_report(sections: Callable[[argparse.Namespace], Iterator[str]], args: argparse.Namespace) -> None:
    """Print the parts of the report as they come, and keep the file up to date."""
    args.out.mkdir(parents=True, exist_ok=True)
    machine = environment(pick_device(None))
    parts = [f"{machine['device']}, torch {machine['versions']['torch']}."]
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            for part in sections(args):
                print(part, end="\n\n", flush=True)
                parts.append(part)
                (args.out / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"report: {args.out / 'report.md'}")
