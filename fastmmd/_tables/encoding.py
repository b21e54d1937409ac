"""A column as features for a kernel, in which every column counts alike.

All scales come from the `fitted` rows: a reference's, or those of all sets, so that a test stays exact.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .cells import LIST, TEXT
from .columns import COMMON_ROWS, Column, listed_numbers
from .vectors import Vectors, weighted_ngrams
from .views import is_prose

LEAST_WIDTH = 16
MOST_LIST_ENTRIES = 1024  # Longer lists are also compared on their length, mean and spread.
Embed = Callable[[list[str]], np.ndarray]


def content_of(column: Column, sizes: np.ndarray, embed: Embed | None) -> Vectors | None:
    """Of its lists, or of its texts unless nearly all are common. `sizes` counts each value's fitted rows."""
    lists, texts = (np.flatnonzero(column.has_form(form)) for form in (LIST, TEXT))
    if sizes[lists].sum() > sizes[texts].sum():
        entries = list(map(listed_numbers, column.texts[lists]))
        width = min(
            max(len(each) for each, size in zip(entries, sizes[lists], strict=True) if size),
            MOST_LIST_ENTRIES,
        )
        rows = np.zeros((len(lists), width + 2))
        for row, each in zip(rows, entries, strict=True):
            row[: min(width, len(each))], row[-2:] = each[:width], (len(each), each.std())
        rows -= np.average(rows, 0, sizes[lists])
        spreads = np.sqrt(np.average(rows**2, 0, sizes[lists]))
        return Vectors.dense(rows / np.where(spreads > 1e-9 * spreads.max(), spreads, 1), lists, len(sizes))
    if embed and _has_sentences(column, sizes):
        return Vectors.dense(embed(column.texts[texts].tolist()), texts, len(sizes))
    if sizes[texts[sizes[texts] < COMMON_ROWS]].sum() < max(2 * COMMON_ROWS, sizes[texts].sum() / 20):
        return None
    return weighted_ngrams(np.where(column.has_form(TEXT), column.texts, ""), sizes * column.has_form(TEXT))


def _has_sentences(column: Column, sizes: np.ndarray) -> bool:
    probe = column.texts[column.has_form(TEXT) & (sizes > 0)][:1000]
    return is_prose(column, sizes) or sum(text.count(" ") for text in probe) > 3 * len(probe)


def normal_scores(column: Column, sizes: np.ndarray) -> np.ndarray:
    """Of each value among the fitted rows of its form, or NaN. Past their range, scores grow slowly."""
    scores = np.full(len(sizes), np.nan)
    for values in column.ordered_forms:
        numbers, own = np.nan_to_num(column.numbers[values]).clip(-1e150, 1e150), sizes[values]
        if own.any():
            known, ranks = numbers[own > 0], ((own.cumsum() - own / 2) / own.sum())[own > 0]
            inside = torch.special.ndtri(torch.from_numpy(np.interp(numbers, known, ranks))).numpy()
            spread = np.ptp(np.interp([0.16, 0.84], ranks, known)) / 2 or abs(known[0]) or 1
            scores[values] = inside + np.arcsinh((numbers - numbers.clip(known[0], known[-1])) / spread)
    return scores


def features_of(column: Column, fitted: int, width: int) -> Tensor:
    """For each value: a number's normal score, content projected to `width`, and its label's direction."""
    sizes = np.bincount(column.codes[:fitted], minlength=len(column.numbers))
    shares, blocks = torch.from_numpy(sizes / fitted).float(), []
    labelled = column.has_form(TEXT) & (not column.role)
    if not column.role and not np.isnan(scores := normal_scores(column, sizes)).all():
        blocks.append(torch.from_numpy(np.nan_to_num(scores))[:, None].float())
    if column.vectors is not None and (sizes[column.has_form(LIST)].any() or _has_sentences(column, sizes)):
        blocks.append(_standardised(column.vectors.projected(width, np.arange(len(sizes))), shares))
        labelled[:] = False
    directions = _directions(column, labelled, sizes, open_ended=fitted < len(column.codes))
    if directions.shape[1] > 1 or not blocks:
        blocks.append(directions * (2**0.5 if blocks else 1))
    return _standardised(torch.cat(blocks, 1), shares)


def _directions(column: Column, labelled: np.ndarray, sizes: np.ndarray, open_ended: bool) -> Tensor:
    """For each value's label: its text if it is `labelled`, and else its form. `open_ended` labels
    leave room for those that no fitted row has."""
    import pandas as pd

    names = np.concatenate(
        [np.array([f"\0{name}" for name in column.form_names], object), column.texts[labelled]]
    )
    labels = column.forms.copy()
    labels[labelled] = len(column.form_names) + np.arange(np.count_nonzero(labelled))
    counts = np.bincount(labels, sizes, len(names))
    if (common := np.count_nonzero(counts >= COMMON_ROWS)) >= LEAST_WIDTH:
        bits = (
            pd.util.hash_array(np.array([name.encode() for name in names], object))[:, None]
            >> np.arange(LEAST_WIDTH, dtype=np.uint64)
            & 1
        )
        return (torch.from_numpy(bits.astype(np.float32) * 2 - 1) / LEAST_WIDTH**0.5)[labels]
    own = max(1, int(common))  # The rare ones count as one.
    places = np.argsort(np.argsort(-counts, kind="stable")).clip(max=own)
    count = own + (open_ended or np.count_nonzero(counts) > own)
    return torch.eye(own + 1, device="cpu")[:, :count][places[labels]]


def _standardised(features: Tensor, shares: Tensor) -> Tensor:
    """Centred, with a summed variance of 1 over the fitted rows, unless they are constant."""
    fitted = shares > 0
    centred = features - (features[fitted] * shares[fitted, None]).sum(0)
    spread = float((centred.square().sum(1) * shares)[fitted].sum().sqrt())
    return centred.div_(spread if spread > 1e-4 else 1)


def comparable_cells(column: Column, fitted: int) -> np.ndarray:
    """For each row, a number that is near another row's only if their cells are."""
    scores = normal_scores(column, np.bincount(column.codes[:fitted], minlength=len(column.numbers)))
    return np.where(np.isnan(scores), 1e4 + 2 * np.arange(len(scores)), scores)[column.codes]
