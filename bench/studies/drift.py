"""The level of `mmd_test` on tables of each kind, and its power on real ones beside two common detectors."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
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
SERIES = {0.15: 0.25, 0.5: 0.5, 0.9: 2}  # each correlation, and its shift
Draw = np.random.Generator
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
            "x": np.where(draw.random(rows) < 0.1, np.nan, draw.lognormal(size=rows).round(2)),
            "shop": draw.zipf(1.3, rows).clip(max=500).astype(str).astype(object) + " shop",
            "rare flag": draw.random(rows) < 0.02,
            "message": [" ".join(draw.choice(words, 6)) for _ in range(rows)],
        }
    )


def subjects(draw: Draw, names: np.ndarray, sizes: Any = 5, levels: np.ndarray | None = None) -> pd.DataFrame:
    who = np.repeat(names, sizes)
    own = (draw.normal(size=names.max() + 1) if levels is None else levels)[who]
    return pd.DataFrame(
        {"who": [f"s{name}" for name in who], "x": own + 0.3 * draw.normal(size=len(who)), "plan": own > 0.5}
    )


def series(draw: Draw, correlation: float, rows: int = 300, columns: int = 1) -> pd.DataFrame:
    values = lfilter([1], [1, -correlation], draw.normal(size=(columns, rows + 500)))[:, 500:]
    return pd.DataFrame(values.T, columns=["x", *map(str, range(1, columns))])


def hourly(draw: Draw, side: int, rows: int = 300) -> pd.DataFrame:
    hours = side * rows + np.arange(rows)
    load = 3 * np.sin(hours * np.pi / 12) + series(draw, 0.6, rows)["x"]
    return pd.DataFrame({"time": np.datetime64("2024-03-01T00:00:00") + 3600 * hours, "x": load})


def shops(draw: Draw, side: int, days: int = 120) -> pd.DataFrame:
    """Five of them, one after another, whose days are good or bad together."""
    shop, day = np.indices((5, days)).reshape(2, -1)
    sales = shop + series(draw, 0.7, days)["x"].to_numpy()[day] / 2 + draw.normal(size=len(day)) / 2
    return pd.DataFrame({"shop": shop, "date": np.datetime64("2024-01-01") + side * days + day, "x": sales})


def dealt(draw: Draw, one_series: bool = True) -> list[pd.DataFrame]:
    """Each hour's row goes to a random set."""
    chosen, times = draw.random(600) < 0.5, np.datetime64("2024-03-01T00:00:00") + 3600 * np.arange(600)
    sources = [series(draw, 0.999, 600)] * 2 if one_series else [series(draw, 0.8, 600) for _ in "ab"]
    return [each.assign(time=times)[kept] for each, kept in zip(sources, (chosen, ~chosen), strict=True)]


def _independent(draw: Draw) -> pd.DataFrame:
    x, noise, other = draw.normal(size=(3, 300))
    return pd.DataFrame({"x": x, "y": other + noise, "z": other})


def kinds_of_rows(draw: Draw) -> dict[str, tuple[list[pd.DataFrame], float]]:
    """Two tables of each kind in which nothing changed, and how far their `x` is then to be shifted."""
    levels, names = draw.normal(size=80), np.arange(80)

    def uneven(*parts: np.ndarray) -> list[pd.DataFrame]:
        return [subjects(draw, part, draw.geometric(0.2, len(part)), levels) for part in parts]

    plain = [_independent(draw) for _ in "ab"]
    return {
        "mixed columns, 300 and 100 rows": ([_mixed(draw, 300), _mixed(draw, 100)], 0.5),
        "independent rows": (plain, 0.25),
        "the same, with `block=1`": (plain, 0.25),
        "the same, sorted by another column": ([each.sort_values("z") for each in plain], 0.25),
        "40 subjects × 5 rows a side": ([subjects(draw, part) for part in np.split(names, 2)], 1),
        "subjects of uneven sizes": (uneven(names[:50], names[50:]), 1),
        "half of the subjects in both sets": (uneven(names[:60], names[20:]), 1),
        **{f"AR(1), ρ = {rho}": ([series(draw, rho) for _ in "ab"], shift) for rho, shift in SERIES.items()},
        "ρ = 0.9, 1,500 and 300 rows": ([series(draw, 0.9, rows) for rows in (1500, 300)], 2),
        "five columns at ρ = 0.9": ([series(draw, 0.9, columns=5) for _ in "ab"], 2),
        "hourly, with a daily cycle": ([hourly(draw, side) for side in (0, 1)], 0.5),
        "5 shops × 120 days a side": ([shops(draw, side) for side in (0, 1)], 0.5),
        "one series at ρ = 0.999, split at random": (dealt(draw), 0.25),
        "two at ρ = 0.8, whose times interleave": (dealt(draw, one_series=False), 0.5),
    }


def verdicts(seed: int) -> dict[str, list[bool]]:
    """For each kind: whether it raised a false alarm, found the shift, and said that the rows are too few."""
    found = {}
    for name, ((a, b), shift) in kinds_of_rows(np.random.default_rng(seed)).items():
        options: Any = {"permutations": 199, "seed": seed, "block": 1 if "block=1" in name else None}
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            pvalues = [
                fastmmd.mmd_test(a, b.assign(x=b["x"] + by * a["x"].std()), **options).pvalue
                for by in (0, shift)
            ]
        too_few = any("too few" in str(warning.message) for warning in said)
        found[f"{name}|{shift}"] = [pvalue <= LEVEL and not too_few for pvalue in pvalues] + [too_few]
    return found


def spam_found(path: Path, trials: int) -> list[float]:
    """How often 500 other messages are told from 500 with no spam, and with a tenth."""
    messages, draw, found = pd.read_csv(path).drop_duplicates("text"), np.random.default_rng(0), []
    ham, spam = (messages["text"][messages["spam"] == label].to_numpy() for label in (0, 1))
    for seed in range(trials):
        a, b = draw.permutation(ham)[:1000].reshape(2, 500)
        mixed = draw.permutation([*b[50:], *draw.choice(spam, 50, replace=False)])
        results = [
            fastmmd.mmd_test(pd.Series(a), pd.Series(other), permutations=199, seed=seed)
            for other in (b, mixed)
        ]
        found.append([result.pvalue <= LEVEL for result in results])
    return list(np.mean(found, 0))


def sections(args: argparse.Namespace) -> Iterator[str]:
    seeds = range(args.seed, args.seed + 2 * args.trials)
    tests = list(map(verdicts, seeds))
    yield f"Shares of {len(tests)} tests at level {LEVEL}. The shift is in deviations."
    rows = [
        [*kind.split("|"), *(f"{share:.1%}" for share in np.mean([each[kind] for each in tests], 0))]
        for kind in tests[0]
    ]
    yield table(["rows", "shift", "false alarms", "shift found", "too few to tell"], rows)
    if args.messages:
        yield "False alarms on messages: {:.0%}. A tenth of spam is found in {:.0%}.".format(
            *spam_found(args.messages, args.trials // 2)
        )
    rows = []
    for name, load in TABLES.items():
        values = load().data
        for change, amounts in CHANGES.items():
            shares = np.mean([rejections(values, *amounts, seed) for seed in seeds[: args.trials]], 0)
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
    parser.add_argument("--seed", type=int, default=0, help="of the first trial on tables")
    parser.add_argument("--messages", type=Path, help="a CSV file with the columns text and spam")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
