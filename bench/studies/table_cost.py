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


def mixed(draw: Draw, rows: int) -> pd.DataFrame:
    columns = {f"number {i}": draw.lognormal(size=rows).round(3) for i in range(10)}
    columns |= {f"category {i}": draw.choice([f"c{k}" for k in range(4**i + 1)], rows) for i in range(6)}
    frame = pd.DataFrame(columns).mask(draw.random((rows, 16)) < 0.02)
    return frame.assign(
        key=draw.integers(1 << 50, size=rows),
        member=draw.random(rows) < 0.3,
        born=np.datetime64("1950-01-01") + draw.integers(20_000, size=rows),
        note=[f"called about order {number}" for number in draw.integers(10**7, size=rows)],
    )


def many_levels(draw: Draw, rows: int) -> pd.DataFrame:
    return pd.DataFrame(draw.choice([f"c{k}" for k in range(2000)], (rows, 20)))


def wide(draw: Draw, rows: int) -> pd.DataFrame:
    return pd.DataFrame(draw.normal(size=(rows, 2000)).round(4))


TABLES: list[tuple[str, Callable[[Draw, int], pd.DataFrame], int]] = [
    ("20 mixed columns", mixed, 100),  # This is nearly all imports.
    ("20 mixed columns", mixed, 100_000),
    ("20 columns of 2,000 levels", many_levels, 10_000),
    ("2,000 columns of numbers", wide, 500),
    ("20 mixed columns", mixed, 1_000_000),
]


def write_table(index: int, paths: list[Path]) -> None:
    _, make, count = TABLES[index]
    for seed, path in enumerate(paths):
        make(np.random.default_rng(seed), count).to_csv(path, index=False)


def cost_of(paths: list[Path]) -> tuple[float, float]:
    """In seconds and gigabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "fastmmd", "test", *paths], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"the test of {paths[0]} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def sections(args: argparse.Namespace) -> Iterator[str]:
    chosen = TABLES[: args.tables]
    files = [[args.out / f"{index}{side}.csv" for side in "ab"] for index in range(len(chosen))]
    with ProcessPoolExecutor(1) as pool:  # A child's peak of memory starts from this process's.
        list(pool.map(write_table, range(len(chosen)), files))
    # In turns, so that a machine's slow minutes fall on all alike.
    costs = np.median([list(map(cost_of, files)) for _ in range(args.turns)], 0).tolist()
    rows = [[name, f"{count:,}", *cost] for (name, _, count), cost in zip(chosen, costs, strict=True)]
    yield table(["CSV files of", "rows a side", "seconds", "peak GB"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = arguments("table_cost", __doc__)
    parser.add_argument("--tables", type=int, default=len(TABLES), help="only the first so many")
    parser.add_argument("--turns", type=int, default=5, help="of which the median is given")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
