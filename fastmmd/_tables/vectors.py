"""Sparse vectors for a column's values: of text by its character n-grams, and of anything dense."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

WIDTH, HASH_BITS, LENGTHS = 4096, 18, (2, 3)
FEW_ENTRIES = 16
AT_ONCE = 1 << 16  # characters or entries, which stay in the cache


class Vectors(NamedTuple):
    """Value v has the entries from `starts[v]` to `starts[v + 1]`."""

    starts: np.ndarray
    places: np.ndarray  # int16, under `width`
    weights: np.ndarray
    width: int

    @staticmethod
    def dense(rows: np.ndarray, values: np.ndarray, count: int) -> "Vectors":
        """These `values`, of `count`, have the `rows`. The others have zeros."""
        starts = np.append(0, np.bincount(values, minlength=count).cumsum() * rows.shape[1])
        places = np.tile(np.arange(rows.shape[1], dtype=np.int16), len(rows))
        return Vectors(starts, places, rows.astype(np.float32).ravel(), rows.shape[1])

    def projected(self, width: int, values: np.ndarray) -> Tensor:
        """Dense rows of at most `width`, with about the same distances."""
        if self.width <= width:
            directions = torch.eye(self.width, device="cpu")
        else:
            source = torch.Generator().manual_seed(0)
            directions = torch.randn(self.width, width, generator=source, device="cpu") / width**0.5
        parts = []
        for _, entries, lengths in self._in_parts(values):
            places, offsets = (
                torch.from_numpy(self.places[entries]).int(),
                torch.from_numpy(lengths.cumsum() - lengths).int(),
            )
            weights = torch.from_numpy(self.weights[entries]).float()
            parts.append(embedding_bag(places, directions, offsets, mode="sum", per_sample_weights=weights))
        return torch.cat(parts)

    def summed(self, values: np.ndarray, groups: np.ndarray, width: int) -> tuple[np.ndarray, float]:
        """The sum of each group's rows, folded to at most `width`, and the sum of all their squares."""
        width = min(width, self.width)
        if self.width < FEW_ENTRIES:  # Those of ranks are many times quicker as dense columns.
            dense = np.zeros((self.width, len(self.starts) - 1), np.float32)
            dense[:, np.diff(self.starts) > 0] = self.weights.reshape(-1, self.width).T
            sums = np.stack([np.bincount(groups, each.take(values)) for each in dense], 1, dtype=np.float32)
            return sums, float(np.square(dense).sum(0) @ np.bincount(values, minlength=dense.shape[1]))
        sums, squares = np.zeros((groups.max() + 1, width), np.float32), 0.0
        for rows, entries, lengths in self._in_parts(values):
            weights, targets = (
                self.weights[entries].astype(np.float32),
                np.repeat(groups[rows] * width, lengths),
            )
            np.add.at(sums.ravel(), targets + self.places[entries] % width, weights)
            squares += float(np.square(weights).sum())
        return sums, squares

    def _in_parts(self, values: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some of the `values` at a time, with the places of their entries and how many each has."""
        lengths = np.diff(self.starts)[values]
        for rows in _slices(lengths):
            own = lengths[rows]
            yield (
                rows,
                np.repeat(self.starts[values[rows]] - (own.cumsum() - own), own) + np.arange(own.sum()),
                own,
            )


def _slices(lengths: np.ndarray) -> list[slice]:
    """Each has few enough rows for a row's number to share 32 bits with a hash."""
    ends = lengths.clip(min=1 + (AT_ONCE >> 31 - HASH_BITS)).cumsum()
    edges = np.unique([0, *ends.searchsorted(np.arange(AT_ONCE, ends[-1], AT_ONCE)), len(lengths)])
    return [slice(*pair) for pair in pairwise(edges)]


def weighted_ngrams(texts: np.ndarray, rows: np.ndarray) -> Vectors:
    """Unit vectors by TF-IDF, whose document frequencies count each text as so many `rows`."""
    parts = [
        (part, *_ngrams(texts[part])) for part in _slices(np.fromiter(map(len, texts), int, len(texts)) + 2)
    ]
    frequencies = np.zeros(1 << HASH_BITS)
    for part, lengths, hashes, _ in parts:
        np.add.at(frequencies, hashes, np.repeat(rows[part].astype(float), lengths))
    rarities = (1 + np.log((1 + rows.sum()) / (1 + frequencies))).astype(np.float32)
    rarities[1 << HASH_BITS - 1 :] *= -1  # Signs make the n-grams that share a place cancel on average.
    starts = np.append(0, np.concatenate([lengths for _, lengths, *_ in parts]).cumsum())
    places, weights = np.empty(starts[-1], np.int16), np.empty(starts[-1], np.float16)
    while parts:
        part, lengths, hashes, counts = parts.pop()
        own, entries = (
            rarities[hashes] * np.sqrt(counts, dtype=np.float32),
            slice(starts[part.start], starts[part.stop]),
        )
        norms = np.ones(len(lengths), np.float32)
        norms[lengths > 0] = np.sqrt(np.add.reduceat(own * own, (lengths.cumsum() - lengths)[lengths > 0]))
        places[entries], weights[entries] = hashes % WIDTH, own / np.repeat(norms, lengths)
    return Vectors(starts, places, weights, WIDTH)


def _ngrams(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How many distinct n-grams each text has, their hashes, and how often each occurs."""
    padded = [f" {text.lower()} " if text else "" for text in texts]
    hashes = characters = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32).copy()
    # Numbers are alike by their first digit and their length. As they stand, no two would share an n-gram.
    digits = characters - ord("0") < 10
    characters[1:][digits[1:] & digits[:-1]] = ord("0")
    owners, found = np.repeat(np.arange(len(texts), dtype=np.uint32), list(map(len, padded))), []
    for length in range(2, max(LENGTHS) + 1):
        hashes = (
            (hashes[:-1] ^ hashes[:-1] >> 15) * np.uint32(0x2C1B3C6D) + characters[length - 1 :]
        ) * np.uint32(0x9E3779B1)
        if length in LENGTHS:
            keys = owners[: len(hashes)] << HASH_BITS | hashes >> 32 - HASH_BITS
            found.append(keys[owners[: len(hashes)] == owners[length - 1 :]])
    keys, counts = np.unique(np.concatenate(found), return_counts=True)
    lengths = np.bincount(keys >> HASH_BITS, minlength=len(texts))
    return lengths, (keys & (1 << HASH_BITS) - 1).astype(np.int32), counts.clip(max=255).astype(np.uint8)
