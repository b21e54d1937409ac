"""Vendi and RRKE of whole sets: their errors beside the exact values, and their cost beside `rke`.

The rows are CIFAR-10's pixels along their 384 leading principal directions. Each set has its own images,
which are mirrored and shifted until there are enough. Linux only.
"""

import argparse
import math
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import fastmmd
from fastmmd._scoring import diversity
from fastmmd_train import Config
from fastmmd_train._datasets import load_dataset

from ..report import table
from .common import arguments, write_report


def real_sets(data: str | None, count: int, features: int = 384) -> list[Tensor]:
    loaded = load_dataset(Config("cifar10", data))  # type: ignore[arg-type]
    images = torch.cat([loaded.images, loaded.held_out])
    directions = torch.pca_lowrank(images[:4000].flatten(1) / 127.5, min(features, images[0].numel()))[2]

    def variant(half: Tensor, index: int) -> Tensor:
        moved = (half.flip(2) if index % 2 else half).roll(4 * (index // 2), 2)
        return torch.cat([(part.flatten(1) / 127.5 - 1) @ directions for part in moved.split(1000)])

    halves = images[0::2], images[1::2]
    return [
        torch.cat([variant(half, i) for i in range(math.ceil(count / len(half)))])[:count] for half in halves
    ]


def entropy(rows: Tensor, sigma: float) -> Tensor:
    return fastmmd.vendi(rows, sigma=sigma).log()


def timed(score: Callable[[], Tensor]) -> tuple[float, float]:
    began = time.perf_counter()
    return score().item(), time.perf_counter() - began


def sections(args: argparse.Namespace) -> Iterator[str]:
    a, b = real_sets(args.cifar10, args.rows)
    for share in args.shares:
        sigma = share * fastmmd.median_sigma(a).item()
        scores = {
            "entropy": partial(entropy, a, sigma=sigma),
            "RRKE": partial(fastmmd.rrke, a, b, sigma=sigma),
        }
        yardstick = min(timed(partial(fastmmd.rke, a, sigma=sigma))[1] for _ in range(2))
        yield f"{args.rows:,} rows, at {share:g} of the median distance. `rke` took {yardstick:.3g} s."
        lines = []
        for name, score in scores.items():
            with mock.patch.object(diversity, "SPECTRUM_ENTRIES", 1):
                value, seconds = timed(score)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            lines.append([name, f"{value:.4f}", seconds, seconds / yardstick, peak])
        for line, score in zip(lines, scores.values(), strict=True):
            line.append(f"{score().item():.4f}" if args.rows**2 <= diversity.SPECTRUM_ENTRIES else None)
        yield table(["score", "iterated", "seconds", "times `rke`", "the process's peak GB", "exact"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = arguments("whole_sets", __doc__, "cifar10")
    parser.add_argument("--rows", type=int, default=50_000, help="up to 16,384, the exact values are added")
    parser.add_argument("--shares", type=float, nargs="+", default=[1.0, 0.5], help="of the median distance")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
