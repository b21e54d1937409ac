"""The pictures that `test --plot` and `rank --plot` draw."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from .._tables.changes import CONTENT, form_in_words, value_in_words
from .._tables.columns import DATE, TIME, Column
from .._tables.views import later_copies
from .toolkit import printable
from .verdict import SHOWN_COLUMNS, Verdict

MOST_BARS, MOST_POINTS = 10, 2000


@contextlib.contextmanager
def figure_in(path: Path, width: float, height: float) -> Iterator[Figure]:
    with (
        matplotlib.rc_context({"text.parse_math": False}),
        warnings.catch_warnings(),
    ):  # Names are text, also with "$".
        warnings.filterwarnings("ignore", "Glyph")
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        figure.savefig(path)


def strip(pictures: Tensor) -> np.ndarray:
    """N×H×W×C images side by side, with a white line between them."""
    gap = max(1, pictures.shape[2] // 32)
    padded = np.pad(
        pictures.expand(-1, -1, -1, 3).numpy(), [(0, 0), (0, 0), (0, gap), (0, 0)], constant_values=255
    )
    return np.hstack(list(padded))[:, :-gap]


def plot_differences(path: Path, verdict: Verdict) -> None:
    names = [
        f"{letter}: {printable(source.name, 40)}" for letter, source in zip("AB", verdict.paths, strict=True)
    ]
    shared = [column for column in verdict.result.columns if column.name not in verdict.unshared]
    shown = shared[: max(3, min(SHOWN_COLUMNS, len(verdict.changed)))]
    with figure_in(path, 11, 6.5 if len(shown) > 3 and not verdict.pair else 3.8) as figure:
        figure.suptitle(
            f"p = {verdict.result.pvalue:.3g}"
            + (f", size {verdict.result.size:.2f}" if verdict.differ else "")
        )
        if verdict.tables:
            table = verdict.tables.table
            columns = dict(zip(table.names, table.columns, strict=True))
            if verdict.pair:
                _pair(figure, [columns[name] for name in verdict.pair], table.counts[0], names)
                return
            for index, column in enumerate(shown):
                axes = figure.add_subplot(-(-len(shown) // 3), min(3, len(shown)), index + 1)
                _column(axes, columns[column.name], verdict, names)
                axes.set_title(
                    f"{printable(column.name, 36)}\nsize {column.size:.2f}, p = {column.pvalue:.3g}",
                    fontsize=10,
                )
            figure.axes[0].legend(fontsize=8)
        elif all(loaded.has_pictures for loaded in verdict.sets):
            for side, (name, loaded) in enumerate(zip(names, verdict.sets, strict=True)):
                title = (
                    f"most typical of {name}"
                    if verdict.typical[side]
                    else f"the first of {name}; none is more typical of it"
                )
                axes = figure.add_subplot(2, 1, side + 1, title=title, xticks=[], yticks=[])
                axes.imshow(
                    strip(loaded.thumbnails(verdict.typical[side] or range(min(8, len(loaded.rows)))))
                )
        else:
            _heights(figure.add_subplot(), verdict.separation, names)
            figure.axes[0].legend()


def _heights(axes: Any, apart: Any, names: list[str]) -> None:
    heights = (
        [each.numpy() for each in apart.heights] if apart and len(apart.heights[0]) else [np.zeros(1)] * 2
    )
    axes.hist(heights, 40, density=True, histtype="step", label=names)
    axes.set(xlabel="more like B on the left, more like A on the right", ylabel="density")


def _on_axis(column: Column) -> np.ndarray | None:
    """Each row's number, if it has the column's commonest form. None for a column that is better in bars."""
    values: Any = max(column.ordered_forms, key=lambda values: column.sizes[values].sum(), default=[])
    if column.role or len(values) <= MOST_BARS:
        return None
    numbers = np.where(np.isin(column.codes, values), column.numbers[column.codes], np.nan)
    if column.forms[values[0]] == DATE:
        return np.where(
            np.isnan(numbers), np.datetime64("NaT", "s"), np.nan_to_num(numbers).astype("datetime64[s]")
        )
    return numbers / 3600 if column.forms[values[0]] == TIME else numbers


def _column(axes: Any, column: Column, verdict: Verdict, names: list[str]) -> None:
    if verdict.findings.changes[column.name].description.startswith(CONTENT):
        _heights(axes, verdict.separation_of_text(column), names)
        return
    if (scale := _on_axis(column)) is not None:
        for values, name in zip(column.of_sets(scale), names, strict=True):
            present = np.sort(values[values == values])
            other = 1 - len(present) / len(values)
            below = np.arange(1, len(present) + 1) / max(1, len(present))
            axes.step(
                present, below, where="post", label=name + f" ({other:.0%} blank or other)" * bool(other)
            )
        axes.set(ylabel="share of rows below", xlabel="hours" * (TIME in column.forms))
        axes.tick_params(axis="x", labelrotation=30 * (scale.dtype.kind == "M"))
        return
    codes, label = _as_labels(column)
    shares = np.array(
        [np.bincount(part, minlength=codes.max() + 1) / len(part) for part in column.of_sets(codes)]
    )
    gaps = np.where(shares.any(0), np.abs(shares[0] - shares[1]), -1)
    order = np.argsort(-gaps, kind="stable")[: min(MOST_BARS, np.count_nonzero(gaps >= 0))][::-1]
    for side, name in enumerate(names):
        axes.barh(np.arange(len(order)) + 0.2 - 0.4 * side, shares[side, order], 0.4, label=name)
    axes.set_yticks(np.arange(len(order)), list(map(label, order)))
    axes.set_xlabel("share of rows")


def _as_labels(column: Column) -> tuple[np.ndarray, Callable[[int], str]]:
    """Each row's label, and the words for one."""
    if not column.role:
        return column.codes, lambda value: printable(value_in_words(column, value), 22)
    repeats = np.concatenate(list(map(later_copies, column.of_sets(column.codes))))
    names = [*(form_in_words(column, form) for form in range(len(column.form_names))), "repeats"]
    return np.where(repeats, len(names) - 1, column.forms[column.codes]), names.__getitem__


def _pair(figure: Figure, columns: list[Column], n: int, names: list[str]) -> None:
    source, coordinates = np.random.default_rng(0), []
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for column, axis in zip(columns, (panels[0].xaxis, panels[0].yaxis), strict=True):
        if (scale := _on_axis(column)) is not None:
            coordinates.append(scale)
            continue
        codes, label = _as_labels(column)
        sizes = np.bincount(codes)
        order = np.argsort(-sizes, kind="stable")
        ticks = [label(code) for code in order[: min(MOST_BARS, np.count_nonzero(sizes))]]
        ticks += ["(others)"] * int(np.count_nonzero(sizes) > MOST_BARS)
        coordinates.append(
            np.argsort(order)[codes].clip(max=MOST_BARS) + source.uniform(-0.3, 0.3, len(codes))
        )
        axis.set_ticks(range(len(ticks)), ticks)
    for side, (axes, name) in enumerate(zip(panels, names, strict=True)):
        rows = source.permutation(np.split(np.arange(len(coordinates[0])), [n])[side])[:MOST_POINTS]
        axes.scatter(
            *(values[rows] for values in coordinates), s=8, alpha=0.5, color=f"C{side}", linewidths=0
        )
        axes.set(title=name, xlabel=printable(columns[0].name, 50), ylabel=printable(columns[1].name, 36))


def plot_copies(path: Path, names: list[str], pairs: list[tuple[Any, Any]]) -> None:
    """Each model's likeliest copies above their nearest training rows, as images, vectors or text."""
    with figure_in(path, 11, 0.4 + 2.6 * len(names)) as figure:
        for panel, name, (samples, originals) in zip(
            figure.subfigures(len(names), 1, squeeze=False)[:, 0], names, pairs, strict=True
        ):
            panel.suptitle(name, x=0.01, ha="left")
            if isinstance(samples, list):
                axes = panel.add_subplot(xticks=[], yticks=[])
                lines = [
                    f"sample    {sample}\ntraining  {original}"
                    for sample, original in zip(samples[:4], originals, strict=False)
                ]
                axes.text(0.01, 0.95, "\n\n".join(lines), family="monospace", fontsize=8, va="top")
            elif samples.ndim == 4:
                for axes, label, pictures in zip(
                    panel.subplots(2), ("sample", "nearest\ntraining"), (samples, originals), strict=True
                ):
                    axes.imshow(strip(pictures))
                    axes.set(xticks=[], yticks=[], ylabel=label)
            else:
                for axes, sample, original in zip(
                    panel.subplots(1, 4, sharey=True), samples, originals, strict=False
                ):
                    axes.plot(original[:64], "o-", markersize=3, label="nearest training row")
                    axes.plot(sample[:64], "x--", markersize=3, label="sample")
                    axes.set_xlabel("feature")
                panel.axes[0].legend(fontsize=8)
