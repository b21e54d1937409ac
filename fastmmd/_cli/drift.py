"""Test whether two sets come from one distribution, and show where they differ."""

import argparse
import json
import math
import sys
from pathlib import Path

from .._drift.two_sample import JOINT_SHARE, compare
from .._engine.task import Options
from .._tables.table import group_labels
from . import sets as reading
from . import table_sets
from .toolkit import named_kernel, printable_line
from .verdict import Verdict

DRIFT_STATUS, UNDECIDED_STATUS = 3, 4
PAIRS = 100_000_000
PERMUTATIONS, MOST_CHOSEN_PERMUTATIONS = 999, 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help=f"{table_sets.TABLE_HELP}; or {reading.SET_HELP}")
    parser.add_argument("b", metavar="B", type=Path)
    reading.add_arguments(parser)
    table_sets.add_arguments(parser)
    parser.add_argument("--level", type=float, default=0.05, help="the rate of false alarms (default: 0.05)")
    parser.add_argument(
        "--min-size",
        type=float,
        metavar="S",
        help="call it drift only if a change is surely larger than S, from 0 to 1",
    )
    dependent = parser.add_mutually_exclusive_group()
    dependent.add_argument(
        "--group", metavar="COLUMN", help="permute whole groups of rows, such as each customer's"
    )
    dependent.add_argument(
        "--block",
        type=int,
        metavar="N",
        help="permute runs of N rows; 1 declares the rows independent (default: as a table shows)",
    )
    parser.add_argument(
        "--permutations", type=int, help=f"default: {PERMUTATIONS}, or as many as --level needs"
    )
    parser.add_argument(
        "--pairs", type=float, help="the most pairs of rows for the kernel (default: 1e8, and 2e7 for tables)"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the columns, rows or pictures that differ"
    )
    parser.add_argument(
        "--fail-on-drift",
        action="store_true",
        help=f"exit with status {DRIFT_STATUS} on drift, and {UNDECIDED_STATUS} on too few rows to tell",
    )


def _permutations(args: argparse.Namespace) -> int:
    if not 0 < args.level < 1:
        raise ValueError(f"--level must be above 0 and below 1, got {args.level:g}")
    if args.permutations is None:  # Twice as many as let a table's joint test reach its share of the level.
        if (needed := math.ceil(2 / JOINT_SHARE / args.level)) > MOST_CHOSEN_PERMUTATIONS:
            raise ValueError(
                f"--level {args.level:g} needs about {needed:,} permutations; ask for them with "
                "--permutations"
            )
        return max(PERMUTATIONS, needed - 1)
    if args.permutations < 1:
        raise ValueError(f"--permutations must be at least 1, got {args.permutations}")
    if 1 / (args.permutations + 1) > args.level:
        raise ValueError(f"--level must be at least 1 / (--permutations + 1); got {args.level:g}")
    return int(args.permutations)


def run(args: argparse.Namespace) -> None:
    paths = [args.a, args.b]
    permutations = _permutations(args)
    if args.min_size is not None and not 0 <= args.min_size < 1:
        raise ValueError(f"--min-size must be at least 0 and below 1, got {args.min_size:g}")
    if args.block is not None and args.block < 1:
        raise ValueError(f"--block must be at least 1, got {args.block}")
    reading.check_plot_path(args.plot)
    tables = table_sets.load_tables(paths, args, group=args.group)
    if args.group and not tables:
        raise ValueError("--group names a column, so A and B must be tables; for runs of rows, give --block")
    sets = [] if tables else reading.load_sets(paths, args)
    kernel = (
        named_kernel(args.kernel or "gaussian", args.sigma or "median") if args.kernel or args.sigma else None
    )
    findings = compare(
        data=tables.table if tables else (sets[0].rows, sets[1].rows),
        kernel=kernel,
        permutations=permutations,
        pairs=(None if tables and kernel is None else PAIRS)
        if args.pairs is None
        else int(min(args.pairs, 1e18)),
        groups=group_labels(tables.frames, args.group) if tables and args.group else None,
        block=args.block,
        seed=args.seed,
        options=Options(),
        device=args.device,
    )
    verdict = Verdict(args, findings, tables, sets)
    print(json.dumps(verdict.as_json()) if args.json else "\n".join(map(printable_line, verdict.lines())))
    if args.plot:
        from .plots import plot_differences

        plot_differences(args.plot, verdict)
    if verdict.drift is not False and args.fail_on_drift:
        sys.exit(DRIFT_STATUS if verdict.drift else UNDECIDED_STATUS)
