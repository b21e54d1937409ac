"""The level of `mmd_test` on tables of each kind, and its power on real ones beside two common detectors."""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter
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
        mean = values[:, column].mean()
        deviation = values[:, column].std()
        b[:, column] = mean + stretch * (b[:, column] - mean) + shift * deviation * draw.choice([-1, 1])
    scaled: Any = [(part - values.mean(0)) / values.std(0) for part in (a, b)]
    pvalues = [
        fastmmd.mmd_test(pd.DataFrame(a), pd.DataFrame(b), permutations=499, seed=seed).pvalue,
        ks_2samp(a, b, method="asymp").pvalue.min() * values.shape[1],
        alibi_pvalue(a, b),
        alibi_pvalue(*scaled),
    ]
    return [pvalue <= LEVEL for pvalue in pvalues]


def _mixed(draw: np.random.Generator, rows: int) -> pd.DataFrame:
    words = ["card", "loan", "fee", "late", "new", "my", "why", "where", "transfer", "account"]
    return pd.DataFrame(
        {
            "key": [f"{number:x}" for number in draw.integers(1 << 40, size=rows)],
            "price": np.where(draw.random(rows) < 0.1, np.nan, draw.lognormal(size=rows).round(2)),
            "shop": draw.zipf(1.3, rows).clip(max=500).astype(str).astype(object) + " shop",
            "rare flag": draw.random(rows) < 0.02,
            "message": [" ".join(draw.choice(words, 6)) for _ in range(rows)],
        }
    )


def _subjects(draw: np.random.Generator, names: np.ndarray, sizes: Any, levels: np.ndarray) -> pd.DataFrame:
    who = np.repeat(names, sizes)
    return pd.DataFrame(
        {"who": who, "x": levels[who] + 0.3 * draw.normal(size=len(who)), "plan": levels[who] > 0.5}
    )


def null_pvalues(seed: int) -> dict[str, float]:
    """One test for each kind of table in which nothing changed."""
    draw = np.random.default_rng(seed)
    levels, names = draw.normal(size=80), np.arange(80)

    def pvalue(sets: Any, **options: Any) -> float:
        return fastmmd.mmd_test(*sets, permutations=199, seed=seed, **options).pvalue

    def subjects(first: np.ndarray, second: np.ndarray, equal: bool = True) -> list[pd.DataFrame]:
        sizes = [5 if equal else draw.geometric(0.2, len(each)) for each in (first, second)]
        return [
            _subjects(draw, each, size, levels) for each, size in zip((first, second), sizes, strict=True)
        ]

    series = [pd.DataFrame({"x": lfilter([1], [1, -0.9], draw.normal(size=400))[100:]}) for _ in "ab"]
    return {
        "mixed columns, 300 and 100 rows": pvalue([_mixed(draw, 300), _mixed(draw, 100)]),
        "40 subjects × 5 rows a side, no groups given": pvalue(subjects(names[:40], names[40:])),
        "the same, with `groups`": pvalue(subjects(names[:40], names[40:]), groups="who"),
        "groups of uneven sizes": pvalue(subjects(names[:50], names[50:], equal=False), groups="who"),
        "half of the groups in both sets": pvalue(
            subjects(names[:60], names[20:], equal=False), groups="who"
        ),
        "AR(1) with ρ = 0.9, 300 rows a side, no blocks given": pvalue(series),
        "the same, with `block=50`": pvalue(series, block=50),
    }


def sections(args: argparse.Namespace) -> Iterator[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the key, and about dependent rows
        nulls = pd.DataFrame([null_pvalues(seed) for seed in range(2 * args.trials)])
    yield f"False alarms in {len(nulls)} tests at level {LEVEL}."
    yield table(
        ["no change in", "false alarms"],
        [[name, f"{share:.1%}"] for name, share in (nulls <= LEVEL).mean().items()],
    )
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
