"""Test whether two sets come from one distribution, and show where they differ."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import MMDTestResult, mmd_test, witness
from .._frames import Table, columns_named, pooled_table
from .._inputs import random_source, shuffled
from .._readers import tables
from ..kernels import Gaussian, Kernel
from . import sets as reading
from .kernel_names import named_kernel

DRIFT_STATUS = 3
TYPICAL = 8
CANDIDATE_ROWS, WITNESS_ROWS = 10_000, 4000  # of each set


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help=f"a CSV, TSV or Parquet table, {reading.SET_HELP}")
    parser.add_argument("b", metavar="B", type=Path)
    reading.add_arguments(parser)
    parser.add_argument("--level", type=float, default=0.05, help="the rate of false alarms (default: 0.05)")
    parser.add_argument("--permutations", type=int, default=999)
    parser.add_argument(
        "--pairs", type=float, default=1e8, help="the most pairs of rows to compare (default: 1e8)"
    )
    parser.add_argument("--ignore", nargs="+", default=[], metavar="COLUMN", help="columns to leave out")
    parser.add_argument(
        "--categories", nargs="+", default=[], metavar="COLUMN", help="columns to read as text"
    )
    parser.add_argument("--decimal", choices=["point", "comma"], help="where a file leaves it open")
    parser.add_argument("--dates", choices=["dmy", "mdy"], help="where a file leaves it open")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the columns, rows or pictures that differ"
    )
    parser.add_argument(
        "--fail-on-drift", action="store_true", help=f"exit with status {DRIFT_STATUS} if the sets differ"
    )


def run(args: argparse.Namespace) -> None:
    paths = [args.a, args.b]
    if not 1 / (args.permutations + 1) <= args.level < 1:
        raise ValueError(
            f"--level must be below 1, and at least 1 / (--permutations + 1); got {args.level:g}"
        )
    if args.plot and not args.plot.parent.is_dir():
        raise FileNotFoundError(f"the folder of --plot {args.plot} does not exist")
    frames, table, sets = _read(paths, args)
    kernel = (
        named_kernel(args.kernel or "gaussian", args.sigma or "median") if args.kernel or args.sigma else None
    )
    options = {
        "kernel": kernel,
        "permutations": args.permutations,
        "pairs": int(min(args.pairs, 1e18)),
        "seed": args.seed,
    }
    result = mmd_test(table, table, **options) if table else mmd_test(sets[0].rows, sets[1].rows, **options)
    heights = _witness([found.rows for found in sets], result, kernel, args.seed)
    typical = [
        places[(values * sign).argsort(descending=True)[:TYPICAL]].tolist()
        for (places, values), sign in zip(heights, (1, -1), strict=True)
    ]
    labels: list[list[Any]] = [
        frames[side].index[rows].tolist()
        if frames
        else [str(files[row]) for row in rows]
        if (files := sets[side].files)
        else rows
        for side, rows in enumerate(typical)
    ]
    drifted = result.pvalue <= args.level
    if args.json:
        report = {
            "pvalue": result.pvalue,
            "statistic": result.statistic,
            "rows": [len(s.rows) for s in sets],
            "drift": drifted,
        }
        report["typical"] = dict(zip("ab", labels, strict=True))
        if table:
            report |= {"columns": [column._asdict() for column in result.columns], "left_out": table.left_out}
        print(json.dumps(report))
    else:
        _describe(args, result, [len(found.rows) for found in sets], table, frames, labels)
    if args.plot:
        from .plots import plot_differences

        pictures = [
            found.pictures[rows]
            for found, rows in zip(sets, typical, strict=True)
            if found.pictures is not None
        ]
        plot_differences(args.plot, paths, result, frames, pictures, [values for _, values in heights])
    if drifted and args.fail_on_drift:
        sys.exit(DRIFT_STATUS)


def _read(
    paths: list[Path], args: argparse.Namespace
) -> tuple[list[Any], Table | None, list[reading.Loaded]]:
    tabular = [path.suffix.lower() in tables.SUFFIXES and not path.is_dir() for path in paths]
    if not any(tabular):
        return [], None, reading.load_sets(paths, args)
    if not all(tabular):
        raise ValueError(
            f"{paths[tabular.index(True)]} is a table but {paths[tabular.index(False)]} is not; "
            f"give two of a kind"
        )
    mark, text = {"point": ".", "comma": ",", None: None}[args.decimal], (*args.categories, *args.ignore)
    frames = [tables.load_table(path, mark, args.dates, text) for path in paths]
    names = str(paths[0]), str(paths[1]) + " again" * (paths[0] == paths[1])
    try:
        table = pooled_table(dict(zip(names, frames, strict=True)), tuple(args.ignore))
    except ValueError as error:
        raise ValueError(f"{error}{' with --ignore' * str(error).endswith(' out')}") from None
    return frames, table, [reading.Loaded(rows) for rows in table.rows()]


def _witness(
    sets: list[Tensor], result: MMDTestResult, kernel: Kernel | None, seed: int
) -> list[tuple[Tensor, Tensor]]:
    """For each set, some rows' numbers and how much more typical they are of the first set."""
    source = random_source(seed)
    places = [shuffled(len(rows), source)[:CANDIDATE_ROWS] for rows in sets]
    chosen = [rows[order.to(rows.device)] for rows, order in zip(sets, places, strict=True)]
    if result.statistic == 0 and not result.sigmas:  # All rows are equal.
        return [(order, torch.zeros(len(order))) for order in places]
    a, b = (rows[:WITNESS_ROWS] for rows in chosen)
    kernel = kernel or Gaussian(result.sigmas[2:])
    return [
        (order, witness(a, b, rows, kernel=kernel).cpu()) for order, rows in zip(places, chosen, strict=True)
    ]


def _describe(
    args: argparse.Namespace,
    result: MMDTestResult,
    counts: list[int],
    table: Table | None,
    frames: list[Any],
    labels: list[list[Any]],
) -> None:
    sizes = f"p = {result.pvalue:.3g}; {counts[0]:,} and {counts[1]:,} rows"
    if result.pvalue <= args.level:
        print(f"{args.a} and {args.b} differ ({sizes}).")
    else:
        print(f"No difference was found between {args.a} and {args.b} ({sizes}).")
    for name, why in table.left_out.items() if table else ():
        print(f"Left out the column {name!r}: {why}.")
    if sum(counts) ** 2 > 2 * args.pairs:
        print(f"Rows were compared in random blocks, to stay within --pairs {args.pairs:g}.")
    if result.pvalue > args.level:
        return
    changed = [column for column in result.columns if column.pvalue <= args.level]
    if table:
        print(
            f"\nColumns that changed (p corrected for {len(table.names)} columns):"
            if changed
            else "\nNo single column stands out; how the columns go together may have changed."
        )
    for column in changed:
        print(f"  {column.name!r}: p = {column.pvalue:.3g}")
    for side, path in enumerate((args.a, args.b)):
        if table:
            shown = columns_named(frames[side], [column.name for column in (changed or result.columns)[:6]])
            print(
                f"\nRows most typical of "
                f"{path}:\n{shown.loc[labels[side][:5]].rename_axis(columns='row').to_string()}"
            )
        else:
            print(
                f"\nMost typical of {path}: "
                f"{'rows ' * isinstance(labels[side][0], int)}{', '.join(map(str, labels[side]))}"
            )
