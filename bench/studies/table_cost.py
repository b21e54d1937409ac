"""The time and peak memory of `python -m fastmmd test` on large tables. Linux only."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from ..report import table
from .common import arguments, write_report

Draw = np.random.Generator
KINDS: list[Callable[[Draw, int], np.ndarray]] = [
    lambda draw, rows: draw.normal(size=rows),
    lambda draw, rows: np.where(draw.random(rows) < 0.02, np.nan, draw.lognormal(size=rows).round(3)),
    lambda draw, rows: draw.poisson(7, rows),
    lambda draw, rows: draw.random(rows) < 0.3,
    lambda draw, rows: draw.choice(list("ABCDE"), rows),
    lambda draw, rows: draw.choice([f"shop {k}" for k in range(300)], rows),
    lambda draw, rows: np.datetime64("1950-01-01") + draw.integers(20_000, size=rows),
    lambda draw, rows: np.datetime64("2025-01-01T00:00:00") + draw.integers(3 * 10**7, size=rows),
    lambda draw, rows: np.char.mod("%x", draw.integers(1 << 50, size=rows)),
    lambda draw, rows: np.char.mod("called about order %d", draw.integers(10**7, size=rows)),
]


def tables_of(seed: int) -> list[tuple[str, list[Callable[[Draw, int], np.ndarray]], int]]:
    """Each one's name, columns and rows. A new seed gives shapes that the code was not tuned on."""
    draw = np.random.default_rng(seed)
    mixed = [KINDS[kind] for kind in draw.integers(len(KINDS), size=20)]
    levels, width = draw.integers(1000, 3000, size=2)
    labels = [f"c{k}" for k in range(levels)]
    return [
        ("20 mixed columns", mixed, 100),  # This is nearly all imports.
        ("20 mixed columns", mixed, 100_000),
        (f"20 columns of {levels:,} levels", [lambda draw, rows: draw.choice(labels, rows)] * 20, 10_000),
        (f"{width:,} columns of numbers", KINDS[:1] * width, 500),
        ("20 mixed columns", mixed, 1_000_000),
    ]


def write_tables(seed: int, files: list[list[Path]]) -> None:
    draw = np.random.default_rng(seed + 1)
    for (_, columns, rows), paths in zip(tables_of(seed), files, strict=False):
        for path in paths:
            frame = pd.DataFrame({f"v{place}": make(draw, rows) for place, make in enumerate(columns)})
            frame.to_csv(path, index=False)


def cost_of(paths: list[Path]) -> tuple[float, float]:
    """In seconds and gigabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "fastmmd", "test", *paths], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"the test of {paths[0]} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def sections(args: argparse.Namespace) -> Iterator[str]:
    chosen = tables_of(args.seed)[: args.tables]
    files = [[args.out / f"{index}{side}.csv" for side in "ab"] for index in range(len(chosen))]
    with ProcessPoolExecutor(1) as pool:  # A child's peak of memory starts from this process's.
        pool.submit(write_tables, args.seed, files).result()
    # In turns, so that a machine's slow minutes fall on all alike.
    costs = np.median([list(map(cost_of, files)) for _ in range(args.turns)], 0).tolist()
    rows = [[name, f"{count:,}", *cost] for (name, _, count), cost in zip(chosen, costs, strict=True)]
    yield table(["CSV files of", "rows a side", "seconds", "peak GB"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = arguments("table_cost", __doc__)
    parser.add_argument("--tables", type=int, help="only the first so many")
    parser.add_argument("--seed", type=int, default=0, help="for the tables' columns and cells")
    parser.add_argument("--turns", type=int, default=5, help="of which the median is given")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
