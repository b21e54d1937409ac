"""Score models' samples against a reference set, order them by KID, and check them for copying."""

import argparse
import json
import math
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import median_sigma, mode_count, nearest, rrke
from .._engine.task import Options
from .._inputs import random_source, sample_sets, shuffled
from .._losses.bandwidths import bind
from .._scoring import fidelity
from .._scoring.estimates import CONFIDENCE, Details, details
from ..kernels import Polynomial
from . import score_table, table_sets
from . import sets as reading
from .toolkit import named_kernel, printable

NEIGHBOURS = 5
MOST_DIVERSITY_ROWS, LEAST_HALF_ROWS = 4096, 50
COPY_SHARE = 0.01  # of new rows, which lie as near to the training set as a copy is taken to
SHOWN_COPIES = 10
OPTIONS = Options()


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


def estimate_kid(samples: Tensor, reference: Tensor) -> Details:
    sets = [samples[None], reference[None]]
    return details(bind(Polynomial(), sets, OPTIONS), sets[0], sets[1], OPTIONS)


def error_of_difference(first: Details, second: Details) -> float:
    """The reference's rows move both estimates alike, so most of their share of the error drops out."""
    effects = torch.cat([first.b_effects, second.b_effects])
    shared, both = effects.cov()[0, 1] / effects.shape[1], first.variance + second.variance
    return math.sqrt((both - 2 * shared).clamp(min=both / 4))


class Reference:
    """What all models' scores share."""

    def __init__(self, rows: Tensor, kernel: Any, source: torch.Generator | None) -> None:
        self.rows, self.kernel, self.source = rows, kernel, source
        self.moments = fidelity.moments(rows, OPTIONS)
        self.radii = fidelity.squared_radii(rows, NEIGHBOURS, OPTIONS) if len(rows) > NEIGHBOURS else None
        self.few = self.sample(rows, MOST_DIVERSITY_ROWS)

    def sample(self, rows: Tensor, count: int) -> Tensor:
        return rows if len(rows) <= count else rows[shuffled(len(rows), self.source)[:count].to(rows.device)]

    def scores(self, name: str, samples: Tensor, count: int) -> tuple[dict[str, Any], Details]:
        """KID uses every row. The other scores depend on the number of rows, so they use `count`."""
        estimate = estimate_kid(samples, self.rows)
        kept = self.sample(samples, count)
        if not estimate.variance.isfinite():
            raise ValueError(f"the KID of {name} overflows; scale the features down")
        entry: dict[str, Any] = {
            "name": name,
            "kid": estimate.value.item(),
            "kid_stderr": math.sqrt(estimate.variance),
            "rows": len(samples),
        }
        entry["frechet"] = fidelity.frechet_between(
            fidelity.moments(kept, OPTIONS), self.moments, OPTIONS
        ).item()
        entry |= dict.fromkeys(fidelity.PrecisionRecall._fields)
        if self.radii is not None and len(kept) > NEIGHBOURS:
            entry |= fidelity.scores_within(self.rows, self.radii, kept, NEIGHBOURS, OPTIONS)._asdict()
        few = self.sample(kept, MOST_DIVERSITY_ROWS)
        entry |= {
            "mode_count": mode_count(few, kernel=self.kernel).item(),
            "rrke": rrke(few, self.few, kernel=self.kernel).item(),
        }
        return entry, estimate


class Copies(NamedTuple):
    share: float
    suspicious: bool
    likeliest: list[int]  # rows of the samples
    originals: list[int]  # their nearest training rows


class CopyCheck:
    def __init__(self, training: Tensor, reference: Tensor) -> None:
        self.training, distances = training, nearest(reference, training).distances[:, 0].sort().values
        self.limit = distances[int(COPY_SHARE * len(distances))]
        self.rows = len(reference)
        # Where new rows often equal training rows, nothing can be nearer, and equal rows are what is counted.
        self.expected = max(COPY_SHARE, (distances == 0).double().mean().item())

    def __call__(self, samples: Tensor) -> Copies:
        distances, indices = (part[:, 0] for part in nearest(samples, self.training))
        share = ((distances < self.limit) | (distances == 0)).double().mean().item()
        chance = 4 * math.sqrt(self.expected * (1 - self.expected) * (1 / len(samples) + 1 / self.rows))
        likeliest = distances.argsort(stable=True)[:SHOWN_COPIES]
        return Copies(
            share, share > self.expected + max(chance, 0.02), likeliest.tolist(), indices[likeliest].tolist()
        )


def run(args: argparse.Namespace) -> None:
    if args.plot and not args.train:
        raise ValueError("--plot shows copies beside their training rows, so it needs --train")
    reading.check_plot_path(args.plot)
    paths = [args.reference, *args.models, *([args.train] if args.train else [])]
    tables = table_sets.load_tables(paths, args)
    loaded = (
        [reading.Loaded(rows.to(args.device)) for rows in tables.table.rows()]
        if tables
        else reading.load_sets(paths, args)
    )
    sets = [
        rows[0]
        for rows in sample_sets(0, **{f"set {index}": each.rows for index, each in enumerate(loaded)})[0]
    ]
    real, models = sets[0], sets[1 : 1 + len(args.models)]
    for path, rows in zip(paths, [real, *models], strict=False):
        if len(rows) < 4:
            raise ValueError(f"{path} has {len(rows)} rows, and an error bar needs at least 4")

    count = min(map(len, models))
    source = random_source(args.seed)
    kernel = named_kernel(args.kernel or "gaussian", args.sigma or median_sigma(real).item() / 2)
    reference = Reference(real, kernel, source)
    check = CopyCheck(sets[-1], real) if args.train else None
    scored = [
        reference.scores(str(path), rows, count) for path, rows in zip(args.models, models, strict=True)
    ]
    copies = [check(rows) for rows in models] if check else []
    for (entry, _), model_copies in zip(scored, copies, strict=False):
        entry |= {"copies": model_copies.share, "copying": model_copies.suspicious}
    scored.sort(key=lambda pair: pair[0]["kid"])
    for entry, estimate in scored:
        entry["tied_with"] = [
            other["name"]
            for other, theirs in scored
            if other is not entry
            and abs(entry["kid"] - other["kid"]) <= CONFIDENCE * error_of_difference(estimate, theirs)
        ]
    entries = [entry for entry, _ in scored]
    if args.json:
        print(json.dumps(entries))
    else:
        halves = _halves(reference, count)
        score_table.show(
            [*entries, *([halves] if halves else [])],
            _remarks(entries, halves, count, check, tables),
            args.format,
        )
    if args.plot:
        _plot(args, copies, loaded, tables)


def _halves(reference: Reference, count: int) -> dict[str, Any] | None:
    """One part of the reference against the rest."""
    taken = min(count, len(reference.rows) // 2)
    if len(reference.rows) < 2 * LEAST_HALF_ROWS:
        return None
    mixed = reference.rows[shuffled(len(reference.rows), reference.source).to(reference.rows.device)]
    return Reference(mixed[taken:], reference.kernel, reference.source).scores(
        score_table.HALVES, mixed[:taken], taken
    )[0]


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
        + (f", and mode count and RRKE {MOST_DIVERSITY_ROWS:,}" if count > MOST_DIVERSITY_ROWS else "")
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
    copies: list[Copies],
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

    names = [
        f"{printable(path, 80)}: {model_copies.share:.1%} copies"
        for path, model_copies in zip(args.models, copies, strict=True)
    ]
    plot_copies(
        args.plot,
        names,
        [
            (shown(1 + index, model_copies.likeliest), shown(-1, model_copies.originals))
            for index, model_copies in enumerate(copies)
        ],
    )
