"""Score models' samples against a reference set, order them by KID, and check them for copying."""

import argparse
import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from .._inputs import random_source, sample_sets, shuffled
from .._losses.bandwidths import median_sigma
from .._scoring.copies import COPY_SHARE, CopyCheck
from .._scoring.scorecard import MOST_KERNEL_ROWS, Scorecard, Scorer
from . import score_table, table_sets
from . import sets as reading
from .toolkit import named_kernel, printable

LEAST_HALF_ROWS = 50
SHOWN_COPIES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference",
        metavar="REFERENCE",
        type=Path,
        help=f"held-out real data: {reading.SET_HELP}; or {table_sets.TABLE_HELP}",
    )
    parser.add_argument("models", metavar="A", type=Path, nargs="+", help="each model's samples")
    parser.add_argument(
        "--train", type=Path, metavar="PATH", help="the training set, to look for copies of it"
    )
    parser.add_argument(
        "--format", choices=score_table.FORMATS, default="text", help="of the table (default: text)"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw each model's likeliest copies beside their training rows",
    )
    reading.add_arguments(parser)
    table_sets.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.plot and not args.train:
        raise ValueError("--plot shows copies beside their training rows, so it needs --train")
    reading.check_plot_path(args.plot)
    paths = [args.reference, *args.models, *([args.train] if args.train else [])]
    tables = table_sets.load_tables(paths, args)
    if tables:
        loaded = [reading.Loaded(rows.to(args.device)) for rows in tables.table.rows()]
    else:
        loaded = reading.load_sets(paths, args)
    named = {f"set {index}": each.rows for index, each in enumerate(loaded)}
    sets = [rows[0] for rows in sample_sets(0, **named)[0]]
    real, models = sets[0], sets[1 : 1 + len(args.models)]
    for path, rows in zip(paths, [real, *models], strict=False):
        if len(rows) < 4:
            raise ValueError(f"{path} has {len(rows)} rows, and an error bar needs at least 4")

    count = min(map(len, models))
    kernel = named_kernel(args.kernel or "gaussian", args.sigma or median_sigma(real).item() / 2)
    scorer = Scorer(real, train=sets[-1] if args.train else None, kernel=kernel, seed=args.seed)
    cards = [_scored(scorer, path, rows, count) for path, rows in zip(args.models, models, strict=True)]
    ranked = sorted(zip(map(str, args.models), cards, strict=True), key=lambda pair: pair[1].kid)
    entries = [
        {"name": name, **card.scores()}
        | {
            "tied_with": [
                other for other, theirs in ranked if theirs is not card and card.is_tied_with(theirs)
            ]
        }
        for name, card in ranked
    ]
    if args.json:
        print(json.dumps(entries))
    else:
        halves = _halves(real, kernel, count, args.seed)
        remarks = _remarks(entries, halves, count, scorer._copy_check, tables)
        score_table.show([*entries, *([halves] if halves else [])], remarks, args.format)
    if args.plot:
        _plot(args, cards, loaded, tables)


def _scored(scorer: Scorer, path: Path, samples: Tensor, count: int) -> Scorecard:
    try:
        return scorer(samples, rows=count)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _halves(real: Tensor, kernel: Any, count: int, seed: int) -> dict[str, Any] | None:
    """One part of the reference against the rest."""
    if len(real) < 2 * LEAST_HALF_ROWS:
        return None
    taken, rows = min(count, len(real) // 2), real[shuffled(len(real), random_source(seed)).to(real.device)]
    card = Scorer(rows[taken:], kernel=kernel, seed=seed)(rows[:taken])
    return {"name": score_table.HALVES, **card.scores()}


def _remarks(
    entries: list[dict[str, Any]],
    halves: dict[str, Any] | None,
    count: int,
    check: CopyCheck | None,
    tables: table_sets.Tables | None,
) -> list[str]:
    remarks = [
        f"Warning: {printable(entry['name'])} copies the training set. {entry['copies']:.0%} of its samples "
        f"lie as near to a training row as only {check.expected:.0%} of new rows do, so its scores do not "
        "show a good model."
        for entry in entries
        if check and entry["copying"]
    ]
    if check and check.expected > COPY_SHARE:
        remarks.append(
            f"{check.expected:.0%} of the reference's rows equal a training row, so copies counts equal "
            "rows. Is the reference held out?"
        )
    remarks += [
        f"{printable(first['name'])} and {printable(second['name'])} cannot be told apart by KID at this "
        "number of rows."
        for first, second in pairwise(entries)
        if second["name"] in first["tied_with"]
    ]
    remarks.append(
        "Lower KID, Fréchet distance and RRKE are better. KID uses every row, and ± is its 95% interval. "
        f"The other scores depend on the number of rows, so they use {count:,} of each model"
        + (f", and mode count, RRKE and MMD² {MOST_KERNEL_ROWS:,}" if count > MOST_KERNEL_ROWS else "")
        + "."
    )
    if halves:
        remarks.append(
            f"The last row is what a perfect model would score: {halves['rows']:,} of the reference's rows "
            "against the rest."
            + (
                " With fewer rows than the models have, its Fréchet distance is higher than theirs would be."
                if halves["rows"] < count
                else ""
            )
        )
    remarks.append(
        "Mode count and RRKE mislead on their own: noise raises the first, and blur can win the second."
    )
    if not check:
        remarks.append(
            "A copy of the training set would score well here too; give --train to check for that."
        )
    if tables:
        remarks += [*tables.notes, *tables.table.notes()]
    return remarks


def _plot(
    args: argparse.Namespace,
    cards: list[Scorecard],
    loaded: list[reading.Loaded],
    tables: table_sets.Tables | None,
) -> None:
    from .plots import plot_copies

    def shown(side: int, rows: list[int]) -> Any:
        if tables:
            cells = tables.cells(side, rows, tables.table.names)
            return [
                printable(" | ".join(map(str, row)), 140) for row in cells.itertuples(index=False, name=None)
            ]
        if all(each.pictures is not None for each in loaded):
            return loaded[side].pictures[rows]  # type: ignore[index]
        return loaded[side].rows[rows].reshape(len(rows), -1).cpu().float()

    names, pairs = [], []
    for side, (path, card) in enumerate(zip(args.models, cards, strict=True), 1):
        assert card.nearest is not None
        distances, indices = (part[:, 0] for part in card.nearest)
        likeliest = distances.argsort(stable=True)[:SHOWN_COPIES]
        names.append(f"{printable(path, 80)}: {card.copies:.1%} copies")
        pairs.append((shown(side, likeliest.tolist()), shown(-1, indices[likeliest].tolist())))
    plot_copies(args.plot, names, pairs)
