"""The picture that `test --plot` draws."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from .. import MMDTestResult
from .._frames import columns_named

MOST_COLUMNS, MOST_BARS = 6, 10


def plot_differences(
    path: Path,
    sources: list[Path],
    result: MMDTestResult,
    frames: list[Any],
    pictures: list[Tensor],
    heights: list[Tensor],
) -> None:
    names = [f"{letter}: {source.name}" for letter, source in zip("AB", sources, strict=True)]
    with matplotlib.rc_context({"text.parse_math": False}):  # Names are text, also with dollar signs.
        figure = Figure(figsize=(10, 6 if frames else 3.5), layout="constrained")
        figure.suptitle(f"p = {result.pvalue:.3g}")
        if frames:
            shown = result.columns[:MOST_COLUMNS]
            for index, column in enumerate(shown):
                axes = figure.add_subplot(-(-len(shown) // 3), min(3, len(shown)), index + 1)
                _column(axes, [columns_named(frame, [column.name]).iloc[:, 0] for frame in frames], names)
                axes.set_title(f"{column.name[:32]} (p = {column.pvalue:.3g})")
            figure.axes[0].legend()
        elif len(pictures) == 2:
            for index, (name, row) in enumerate(zip(names, pictures, strict=True)):
                axes = figure.add_subplot(
                    2, 1, index + 1, title=f"most typical of {name}", xticks=[], yticks=[]
                )
                axes.imshow(np.hstack(list(row.expand(-1, -1, -1, 3).numpy())))
        else:
            axes = figure.add_subplot(
                xlabel="witness: more like B on the left, more like A on the right", ylabel="density"
            )
            axes.hist([values.numpy() for values in heights], 40, density=True, histtype="step", label=names)
            axes.legend()
        figure.savefig(path)


def _column(axes: Any, parts: list[Any], names: list[str]) -> None:
    import pandas as pd

    pooled = pd.concat(parts)
    if pooled.dtype.kind in "fiuM" and pooled.nunique() > MOST_BARS:
        for part, name in zip(parts, names, strict=True):
            if len(present := part.dropna()):
                axes.step(
                    present.sort_values(),
                    np.arange(1, len(present) + 1) / len(present),
                    where="post",
                    label=name + f" ({part.isna().mean():.0%} missing)" * bool(pooled.isna().any()),
                )
        axes.set_ylabel("share of rows below")
        axes.tick_params(axis="x", labelrotation=30 * (pooled.dtype.kind == "M"))
        return
    shares = pd.concat(
        [part.astype(object).fillna("(missing)").map(str).value_counts(normalize=True) for part in parts],
        axis=1,
    ).fillna(0)
    shares = shares.loc[(shares.iloc[:, 0] - shares.iloc[:, 1]).abs().nlargest(MOST_BARS).index[::-1]]
    places = np.arange(len(shares))
    for side, name in enumerate(names):
        axes.barh(places + 0.2 - 0.4 * side, shares.iloc[:, side], 0.4, label=name)
    axes.set_yticks(places, [label[:20] for label in shares.index])
    axes.set_xlabel("share of rows")
