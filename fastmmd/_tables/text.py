"""Text as vectors, with no model."""

from itertools import pairwise

import numpy as np

WIDTH, LENGTHS = 128, (3, 5)
CHARACTERS_AT_ONCE = 1 << 20


def hashed_ngrams(texts: list[str]) -> np.ndarray:
    """Unit vectors of each text's character n-grams, which are hashed into a few signed counts."""
    ends = np.cumsum([len(text) + 2 for text in texts])
    edges = np.unique(
        [0, *ends.searchsorted(np.arange(CHARACTERS_AT_ONCE, ends[-1], CHARACTERS_AT_ONCE)), len(texts)]
    )
    return np.concatenate([_hashed(texts[first:last]) for first, last in pairwise(edges)])


def _hashed(texts: list[str]) -> np.ndarray:
    padded = [f" {text.lower()} " for text in texts]
    characters = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in padded])
    counts = np.zeros(len(texts) * WIDTH)
    hashes = characters
    for length in range(2, max(LENGTHS) + 1):
        hashes = (hashes[:-1] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) ^ characters[length - 1 :]
        if length in LENGTHS:
            inside = owners[: len(hashes)] == owners[length - 1 :]
            mixed = (hashes[inside] * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)).astype(np.int64)
            counts += np.bincount(
                owners[: len(hashes)][inside] * WIDTH + mixed % WIDTH, 1 - 2 * (mixed >> 20 & 1), len(counts)
            )
    vectors = counts.reshape(-1, WIDTH)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)).astype(np.float16)
