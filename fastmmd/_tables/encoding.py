"""A column as features for a kernel, in which every column counts alike.

All scales come from the fitted rows: a reference's, or those of all sets, so that a test stays exact. `sizes`
counts them for each value.
"""

from collections.abc import Callable

import numpy as np
import torch

from .columns import COMMON_ROWS, LIST, TEXT, Column, commonest, mid_ranks
from .values import listed_numbers
from .vectors import Vectors, weighted_ngrams
from .views import is_prose

LEAST_WIDTH = 16
MOST_LIST_ENTRIES = 1024  # Longer lists are also compared on their length, mean and spread.
Embed = Callable[[list[str]], np.ndarray]


def content_of(column: Column, sizes: np.ndarray, embed: Embed | None) -> Vectors | None:
    """Of its lists, or of its texts unless nearly all are common."""
    lists, texts = (np.flatnonzero(column.forms == form) for form in (LIST, TEXT))
    if sizes[lists].sum() > sizes[texts].sum():
        entries = list(map(listed_numbers, column.texts[lists]))
        width = min(np.array(list(map(len, entries)))[sizes[lists] > 0].max(), MOST_LIST_ENTRIES)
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
    return weighted_ngrams(np.where(column.forms == TEXT, column.texts, ""), sizes * (column.forms == TEXT))


def _has_sentences(column: Column, sizes: np.ndarray) -> bool:
    probe = column.texts[np.flatnonzero((column.forms == TEXT) & (sizes > 0))[:1000]]
    return is_prose(column, sizes) or sum(text.count(" ") for text in probe) > 3 * len(probe)


def _normal_scores(column: Column, sizes: np.ndarray) -> np.ndarray:
    """Of each value among the fitted rows of its form, or NaN. Past their range, scores grow slowly."""
    scores = np.full(len(sizes), np.nan)
    for values in column.ordered_forms:
        if not (own := sizes[values]).any():
            continue
        ranks, beyond = mid_ranks(own), 0
        if not own.all():
            numbers = column.numbers[values].clip(-1e150, 1e150)
            known, ranks = numbers[own > 0], ranks[own > 0]
            spread = np.ptp(np.interp([0.16, 0.84], ranks, known)) / 2 or abs(known[0]) or 1
            beyond = np.arcsinh((numbers - numbers.clip(known[0], known[-1])) / max(spread, 1e-150))
            ranks = np.interp(numbers, known, ranks)
        scores[values] = torch.special.ndtri(torch.from_numpy(ranks)).numpy() + beyond
    return scores


def features_of(column: Column, sizes: np.ndarray, width: int) -> np.ndarray:
    """For each value: a number's normal score, content projected to `width`, and its label's direction."""
    shares, blocks = (sizes / sizes.sum()).astype(np.float32), []
    labelled = (column.forms == TEXT) & (not column.role)
    if not column.role and not (unordered := np.isnan(scores := _normal_scores(column, sizes))).all():
        blocks.append(np.where(unordered, 0, scores)[:, None])
    if column.vectors is not None and (sizes[column.forms == LIST].any() or _has_sentences(column, sizes)):
        blocks.append(_standardised(column.vectors.projected(width, np.arange(len(sizes))).numpy(), shares))
        labelled[:] = False
    directions = _directions(column, labelled, sizes)
    if directions.shape[1] > 1 or not blocks:
        blocks.append(directions * (2**0.5 if blocks else 1))
    return _standardised(np.concatenate(blocks, 1, dtype=np.float32), shares)


def _directions(column: Column, labelled: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each value's label: its text if it is `labelled`, and else its form."""
    import pandas as pd

    names = [f"\0{name}" for name in column.form_names] + column.texts[labelled].tolist()
    labels = column.labels(labelled)
    counts = np.bincount(labels, sizes, len(names))
    if len(common := commonest(counts, LEAST_WIDTH)) == LEAST_WIDTH:
        hashes = pd.util.hash_array(np.array([name.encode() for name in names], object))
        bits = hashes[:, None] >> np.arange(LEAST_WIDTH, dtype=np.uint64) & 1
        return ((bits.astype(np.float32) * 2 - 1) / LEAST_WIDTH**0.5)[labels]
    # The rare ones count as one, with those that no fitted row has.
    common = common if len(common) else commonest(counts, 1, least=1)
    places = np.full(len(names), len(common))
    places[common] = np.arange(len(common))
    has_rest = sizes.sum() < len(column.codes) or np.count_nonzero(counts) > len(common)
    return np.eye(len(common) + 1, len(common) + int(has_rest), dtype=np.float32)[places[labels]]


def _standardised(features: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """In place: centred, with a summed variance of 1 over the fitted rows, unless they are constant."""
    features -= np.einsum("v,vf->f", shares, features, dtype=float).astype(np.float32)
    spread = float((np.einsum("vf,vf->v", features, features) * shares).sum(dtype=float)) ** 0.5
    features /= spread if spread > 1e-4 else 1
    return features


def comparable_cells(column: Column, sizes: np.ndarray) -> np.ndarray:
    """For each row, a number that is near another row's only if their cells are."""
    scores = _normal_scores(column, sizes)
    return np.where(np.isnan(scores), 1e4 + 2 * np.arange(len(scores)), scores)[column.codes]
