"""The power of `mmd_test` on real tables with one changed column, beside two common detectors."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from sklearn import datasets

import fastmmd

from ..report import table
from .common import arguments, write_report
from .power import LEVEL, alibi_pvalue

TABLES = {
    "breast cancer": datasets.load_breast_cancer,
    "diabetes": datasets.load_diabetes,
    "wine": datasets.load_wine,
}
CHANGES = {"none": (0, 1), "shift 0.25 sd": (0.25, 1), "shift 0.5 sd": (0.5, 1), "spread × 1.5": (0, 1.5)}


def rejections(values: np.ndarray, shift: float, stretch: float, seed: int) -> list[bool]:
    draw = np.random.default_rng(seed)
    a, b = np.array_split(draw.permutation(values)[:400], 2)
    # A column of few values would give the change away by its new values alone.
    column = draw.choice([i for i in range(values.shape[1]) if len(np.unique(values[:, i])) > 20])
    if (shift, stretch) != (0, 1):
        mean, deviation = values[:, column].mean(), values[:, column].std()
        b[:, column] = mean + stretch * (b[:, column] - mean) + shift * deviation * draw.choice([-1, 1])
    scaled: Any = [(part - values.mean(0)) / values.std(0) for part in (a, b)]
    pvalues = [
        fastmmd.mmd_test(pd.DataFrame(a), pd.DataFrame(b), permutations=499, seed=seed).pvalue,
        ks_2samp(a, b, method="asymp").pvalue.min() * values.shape[1],
        alibi_pvalue(a, b),
        alibi_pvalue(*scaled),
    ]
    return [pvalue <= LEVEL for pvalue in pvalues]


def sections(args: argparse.Namespace) -> Iterator[str]:
    rows = []
    for name, load in TABLES.items():
        values = load().data
        for change, amounts in CHANGES.items():
            shares = np.mean([rejections(values, *amounts, seed) for seed in range(args.trials)], 0)
            rows.append([f"{name}, {values.shape[1]} columns", change, *(f"{share:.2f}" for share in shares)])
    yield f"Share of {args.trials} tests that reject at level {LEVEL}, with up to 200 rows a side."
    yield table(
        [
            "table",
            "one column's change",
            "fastmmd",
            "KS, Bonferroni",
            "alibi-detect's rule",
            "the same, standardised",
        ],
        rows,
    )


def main(argv: list[str] | None = None) -> None:
    parser = arguments("drift", __doc__)
    parser.add_argument("--trials", type=int, default=200)
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
