"""Order models by their KID against a reference set."""

import argparse
import json
import math
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import median_sigma, mode_count, rrke
from .._inputs import Options, random_source, sample_sets, shuffled
from .._statistics.bandwidths import bind
from .._statistics.estimates import Details, details
from ..kernels import Polynomial
from . import sets as reading
from .kernel_names import named_kernel

MOST_DIVERSITY_ROWS = 4096
CONFIDENCE = 1.96  # standard errors, for 95%


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", metavar="REFERENCE", type=Path, help=reading.SET_HELP)
    parser.add_argument("models", metavar="A", type=Path, nargs="+", help="each model's samples")
    reading.add_arguments(parser)


def _kid(samples: Tensor, reference: Tensor) -> Details:
    options, (sets, _) = Options("auto", "float32"), sample_sets(0, samples=samples, reference=reference)
    return details(bind(Polynomial(), sets, options), sets[0], sets[1], options)


def _differ(first: Details, second: Details) -> bool:
    """The reference's rows move both estimates alike, so most of their share of the error drops out."""
    effects = torch.cat([first.b_effects, second.b_effects])
    shared = effects.cov()[0, 1] / effects.shape[1]
    variance = (first.variance + second.variance - 2 * shared).clamp(
        min=(first.variance + second.variance) / 4
    )
    return bool((first.value - second.value).abs() > CONFIDENCE * variance.sqrt())


def run(args: argparse.Namespace) -> None:
    paths = [args.reference, *args.models]
    reference, *models = sets = [found.rows for found in reading.load_sets(paths, args)]
    for path, rows in zip(paths, sets, strict=True):
        if len(rows) < 4:
            raise ValueError(f"{path} has {len(rows)} rows, and an error bar needs at least 4")
    # Mode count and RRKE depend on the number of rows, so every model gets the same number.
    count, source = min(MOST_DIVERSITY_ROWS, *map(len, models)), random_source(args.seed)
    kernel = named_kernel(args.kernel or "gaussian", args.sigma or median_sigma(reference).item() / 2)
    compared = reference[shuffled(len(reference), source)[:MOST_DIVERSITY_ROWS].to(reference.device)]
    found: list[tuple[dict[str, Any], Details]] = []
    for path, rows in zip(args.models, models, strict=True):
        estimate, kept = _kid(rows, reference), rows[shuffled(len(rows), source)[:count].to(rows.device)]
        if not estimate.variance.isfinite():
            raise ValueError(f"the KID of {path} overflows; scale the features down")
        entry: dict[str, Any] = {
            "name": str(path),
            "kid": estimate.value.item(),
            "kid_stderr": math.sqrt(estimate.variance),
            "rows": len(rows),
        }
        entry |= {
            "mode_count": mode_count(kept, kernel=kernel).item(),
            "rrke": rrke(kept, compared, kernel=kernel).item(),
        }
        found.append((entry, estimate))
    found.sort(key=lambda pair: pair[0]["kid"])
    for entry, estimate in found:
        entry["tied_with"] = [
            other["name"] for other, theirs in found if other is not entry and not _differ(estimate, theirs)
        ]
    entries = [entry for entry, _ in found]
    if args.json:
        print(json.dumps(entries))
        return
    width = max(len(entry["name"]) for entry in entries)
    print(f"   {'model':<{width}}{'rows':>9}{'KID':>12}  {'± 95%':<10}{'mode count':>11}{'RRKE':>9}")
    for place, entry in enumerate(entries, 1):
        print(
            f"{place:<3}{entry['name']:<{width}}{entry['rows']:>9,}{entry['kid']:>12.4g}  "
            f"± {CONFIDENCE * entry['kid_stderr']:<8.2g}{entry['mode_count']:>11.4g}{entry['rrke']:>9.3g}"
        )
    for first, second in pairwise(entries):
        if second["name"] in first["tied_with"]:
            print(f"{first['name']} and {second['name']} cannot be told apart at this number of rows.")
    print(f"Lower KID is better, and uses every row. Mode count and RRKE use {count:,} rows of each model.")
