"""Sparse vectors for a column's values: of text by its character n-grams, and of anything dense."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .threads import in_threads

WIDTH, HASH_BITS, LENGTHS = 4096, 18, (2, 3)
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

        def project(rows: slice) -> Tensor:
            places, weights, lengths = self._entries(values[rows])
            offsets = torch.from_numpy(lengths.cumsum() - lengths).int()
            return embedding_bag(places.int(), directions, offsets, mode="sum", per_sample_weights=weights)

        return torch.cat([project(rows) for rows in _slices(np.diff(self.starts)[values])])

    def summed(self, values: np.ndarray, groups: np.ndarray, width: int) -> tuple[np.ndarray, float]:
        """The sum of each group's rows, folded to at most `width`, and the sum of all their squares."""
        width = min(width, self.width)
        sums, squares = np.zeros((groups.max() + 1, width), np.float32), 0.0
        for rows in _slices(np.diff(self.starts)[values]):
            places, weights, lengths = self._entries(values[rows])
            folded = places.numpy() % width if width < self.width else places.numpy()
            np.add.at(sums.ravel(), np.repeat(groups[rows] * width, lengths) + folded, weights.numpy())
            squares += float(np.square(weights.numpy()).sum())
        return sums, squares

    def _entries(self, values: np.ndarray) -> tuple[Tensor, Tensor, np.ndarray]:
        """The places and weights of these values' entries, and how many each has."""
        lengths = self.starts[values + 1] - self.starts[values]
        firsts = self.starts[values] - (lengths.cumsum() - lengths)
        entries = np.repeat(firsts, lengths) + np.arange(lengths.sum())
        places, weights = (torch.from_numpy(part.take(entries)) for part in (self.places, self.weights))
        return places, weights.float(), lengths


def _slices(lengths: np.ndarray) -> list[slice]:
    """Each has few enough rows for a row's number to share 32 bits with a hash."""
    ends = lengths.clip(min=1 + (AT_ONCE >> 31 - HASH_BITS)).cumsum()
    edges = np.unique([0, *ends.searchsorted(np.arange(AT_ONCE, ends[-1], AT_ONCE)), len(lengths)])
    return [slice(*pair) for pair in pairwise(edges)]


def weighted_ngrams(texts: np.ndarray, rows: np.ndarray) -> Vectors:
    """Unit vectors by TF-IDF, whose document frequencies count each text as so many `rows`."""
    parts = _slices(np.fromiter(map(len, texts), int, len(texts)) + 2)
    found = in_threads(_ngrams, (texts[part] for part in parts), rows=len(texts))
    frequencies = np.zeros(1 << HASH_BITS)
    for part, (lengths, hashes, _) in zip(parts, found, strict=True):
        np.add.at(frequencies, hashes, np.repeat(rows[part].astype(float), lengths))
    rarities = (1 + np.log((1 + rows.sum()) / (1 + frequencies))).astype(np.float32)
    rarities[1 << HASH_BITS - 1 :] *= -1  # Signs make the n-grams that share a place cancel on average.
    starts = np.append(0, np.concatenate([lengths for lengths, *_ in found]).cumsum())
    places, weights = np.empty(starts[-1], np.int16), np.empty(starts[-1], np.float16)
    for part in reversed(parts):
        lengths, hashes, counts = found.pop()
        own = rarities.take(hashes) * np.sqrt(counts, dtype=np.float32)
        entries, norms = slice(starts[part.start], starts[part.stop]), np.ones(len(lengths), np.float32)
        norms[lengths > 0] = np.sqrt(np.add.reduceat(own * own, (lengths.cumsum() - lengths)[lengths > 0]))
        places[entries] = hashes & WIDTH - 1
        # Torch converts to float16 several times as fast as NumPy.
        torch.from_numpy(weights[entries]).copy_(torch.from_numpy(own / np.repeat(norms, lengths)))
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
