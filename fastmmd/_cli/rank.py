"""Score models' samples against a reference set, order them by KID, and check them for copying."""

import argparse
import dataclasses
import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from .._engine.task import Options
from .._inputs import random_source, shuffled
from .._losses.bandwidths import median_sigma
from .._networks import ModelUnavailable
from .._readers.saved_features import holds_statistics, load_statistics
from .._scoring import fidelity
from .._scoring.copies import COPY_SHARE, CellCopyCheck, CopyCheck
from .._scoring.inception import inception_score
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
    parser.add_argument(
        "--rows", type=int, help="of each model, for the scores that depend on that (default: the fewest)"
    )
    reading.add_arguments(parser)
    table_sets.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.plot and not args.train:
        raise ValueError("--plot shows copies beside their training rows, so it needs --train")
    reading.check_plot_path(args.plot)
    if holds_statistics(args.reference):
        _rank_by_frechet(args)
        return
    paths = [args.reference, *args.models, *([args.train] if args.train else [])]
    tables = table_sets.load_tables(paths, args, by_reference=True)
    if tables:
        loaded = [reading.Loaded(rows.to(args.device)) for rows in tables.table.rows()]
    else:
        loaded = _load_sets(paths, args, "dinov2")
    sets, features = [each.rows for each in loaded], reading.features_note(loaded)
    real, models = sets[0], sets[1 : 1 + len(args.models)]
    for path, rows in zip(paths, [real, *models], strict=False):
        if len(rows) < 4:
            raise ValueError(f"{path} has {len(rows)} rows, and an error bar needs at least 4")

    count = _rows_used(args, models)
    kernel = named_kernel(args.kernel or "gaussian", args.sigma or median_sigma(real).item() / 2)
    scorer = Scorer(
        real, train=sets[-1] if args.train and not tables else None, kernel=kernel, seed=args.seed
    )
    cards = [_scored(scorer, path, rows, count) for path, rows in zip(args.models, models, strict=True)]
    check = scorer._copy_check
    if tables and args.train:
        held_out, *cells, train = (each.to(args.device) for each in tables.table.cells())
        check = CellCopyCheck(train, held_out)
        cards = [
            dataclasses.replace(card, **check(own)._asdict()) for card, own in zip(cards, cells, strict=True)
        ]
    ranked = sorted(zip(map(str, args.models), cards, loaded[1:], strict=False), key=lambda each: each[1].kid)
    entries = [
        {
            "name": name,
            **card.scores(),
            **_inception_scores(model.logits, count, args.seed),
            "tied_with": [
                other for other, theirs, _ in ranked if theirs is not card and card.is_tied_with(theirs)
            ],
            "features": features or ("encoded columns" if tables else "as given"),
        }
        for name, card, model in ranked
    ]
    failures = [
        *dict.fromkeys(f"{name} is left out: {why}" for card in cards for name, why in card.failures.items())
    ]
    if args.json:
        print(json.dumps(entries))
    else:
        halves = _halves(loaded[0], kernel, count, args.seed)
        remarks = _feature_remarks(loaded) + _remarks(entries, halves, count, check, tables)
        score_table.show([*entries, *([halves] if halves else [])], remarks, args.format)
    if args.plot:
        _plot(args, cards, loaded, tables)
    if failures:
        raise ValueError("; ".join(failures))


def _scored(scorer: Scorer, path: Path, samples: Tensor, count: int) -> Scorecard:
    try:
        return scorer(samples, rows=count)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _load_sets(paths: list[Path], args: argparse.Namespace, default: str) -> list[reading.Loaded]:
    try:
        return reading.load_sets(paths, args, default)
    except (ModelUnavailable, ModuleNotFoundError) as error:
        missing = isinstance(error, ModuleNotFoundError)
        remedy = 'pip install ".[eval]" in the checkout' if missing else "give a copy's folder as --model"
        raise OSError(
            f"{error}. Images are ranked in a network's features: {remedy}, or pass --features pixels"
        ) from None


def _rows_used(args: argparse.Namespace, models: list[Tensor]) -> int:
    fewest = min(map(len, models))
    if args.rows is not None and not 4 <= args.rows <= fewest:
        raise ValueError(
            f"--rows must be from 4 to {fewest:,}, which the smallest model has; got {args.rows}"
        )
    return args.rows or fewest


def _some(rows: Tensor, count: int, seed: int) -> Tensor:
    return rows[shuffled(len(rows), random_source(seed))[:count].to(rows.device)]


def _inception_scores(logits: Tensor | None, count: int, seed: int) -> dict[str, float]:
    if logits is None:
        return {}
    value, std = inception_score(_some(logits, count, seed), splits=min(10, count))
    return {"inception_score": value, "inception_score_std": std}


def _halves(real: reading.Loaded, kernel: Any, count: int, seed: int) -> dict[str, Any] | None:
    """One part of the reference against the rest."""
    if len(real.rows) < 2 * LEAST_HALF_ROWS:
        return None
    taken, rows = min(count, len(real.rows) // 2), _some(real.rows, len(real.rows), seed)
    card = Scorer(rows[taken:], kernel=kernel, seed=seed)(rows[:taken])
    return {"name": score_table.HALVES, **card.scores(), **_inception_scores(real.logits, taken, seed)}


def _rank_by_frechet(args: argparse.Namespace) -> None:
    """Against pytorch-fid's statistics, which are of Inception's features unless the flags say otherwise."""
    if args.train:
        raise ValueError(f"--train needs held-out rows, but {args.reference} holds only their statistics")
    mean, covariance = (part.to(args.device) for part in load_statistics(args.reference))
    loaded = _load_sets(args.models, args, "inception")
    if (width := loaded[0].rows[0].numel()) != len(mean):
        raise ValueError(f"{args.reference} has {len(mean)} features but {args.models[0]} has {width}")
    count, moments = _rows_used(args, [each.rows for each in loaded]), (mean, fidelity.factor_of(covariance))
    if count < 2:
        raise ValueError("the Fréchet distance needs at least two rows of each model")
    entries: list[dict[str, Any]] = []
    for path, model in zip(args.models, loaded, strict=True):
        own = fidelity.moments(_some(model.rows, count, args.seed).reshape(count, -1), Options())
        frechet = fidelity.frechet_between(own, moments, Options()).item()
        entries.append({"name": str(path), "rows": len(model.rows), "frechet": frechet})
        entries[-1] |= _inception_scores(model.logits, count, args.seed)
        entries[-1]["features"] = reading.features_note(loaded) or "as given"
    entries.sort(key=lambda entry: entry["frechet"])
    if args.json:
        print(json.dumps(entries))
        return
    remark = (
        f"A reference of statistics gives only the Fréchet distance, here of {count:,} rows of each model."
    )
    score_table.show(entries, [*_feature_remarks(loaded), remark], args.format)


def _feature_remarks(loaded: list[reading.Loaded]) -> list[str]:
    features = reading.features_note(loaded)
    remarks = [f"Features: {features}."] if features else []
    if any(each.logits is not None for each in loaded):
        remarks.append(
            "The Inception Score is by that network's weights, so compare it only with scores by the same. A "
            "model that was trained on an ImageNet network's features flatters itself under it."
        )
    return remarks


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
        if all(each.has_pictures for each in loaded[1:]):
            return loaded[side].thumbnails(rows)
        return loaded[side].rows[rows].reshape(len(rows), -1).cpu().float()

    names, pairs = [], []
    for side, (path, card) in enumerate(zip(args.models, cards, strict=True), 1):
        assert card.nearest is not None
        distances, indices = (part[:, 0] for part in card.nearest)
        likeliest = distances.argsort(stable=True)[:SHOWN_COPIES]
        names.append(f"{printable(path, 80)}: {card.copies:.1%} copies")
        pairs.append((shown(side, likeliest.tolist()), shown(-1, indices[likeliest].tolist())))
    plot_copies(args.plot, names, pairs)
