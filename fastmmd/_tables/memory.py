"""How long a series remembers, and how long its blocks must therefore be."""

import math
from typing import NamedTuple

import numpy as np

LONG_LAGS, LONG_EVIDENCE = (8, 64), 5.0
# Blocks lose the covariance across their ends. They are long enough to lose no more than the first share of a
# mean's variance if that leaves enough of them, and never lose more than the second.
SMALL_LOSS, LARGEST_LOSS, ENOUGH_BLOCKS, MOST_BLOCKS = 0.1, 0.35, 12, 1000


class Memory(NamedTuple):
    """Past a cycle of `period` rows, those k apart have the correlation `first` · `decay`^(k − 1)."""

    first: float
    decay: float
    period: int
    neighbours: float  # their correlation, with the cycle

    def loss(self, length: np.ndarray | int) -> np.ndarray:
        lost = 2 * self.first * (1 - self.decay**length) / (length * (1 - self.decay) ** 2)
        return np.asarray(lost / (1 + 2 * self.first / (1 - self.decay)))


def memory_of(sets: list[np.ndarray], evidence: float) -> Memory | None:
    """A change part of the way through a set, or a memory that only one set has, is drift and no evidence."""
    sets = [series - series.mean() for series in sets]
    steady = list(map(_without_step, sets))
    for lags in (1, *LONG_LAGS):
        if 8 * lags > min(map(len, sets)):
            return None
        sums, variances = zip(*(_lagged_sums(series, lags) for series in steady), strict=True)
        if not all(variances):
            return None
        if sum(sums) > (evidence if lags == 1 else LONG_EVIDENCE) * math.sqrt(sum(variances)):
            break
    else:
        return None
    deviates, lengths = sums / np.sqrt(variances), np.array(list(map(len, sets)))
    expected = np.sqrt(lengths) * (deviates / np.sqrt(lengths)).max()
    if ((deviates < evidence) & (deviates < expected - 4.5)).any():
        return None
    correlations, total = _correlations(sets), lengths.sum()
    neighbours, period = correlations[1], _period(sets, correlations)
    if period > 1:
        correlations = _correlations([_without_cycle(series, period) for series in sets])
    span = (
        max(lags, int(np.argmax(np.append(correlations, 0) <= 0)) - 1)
        if period == 1 or correlations[1] > 0
        else 1
    )
    # A sample's correlations are too low by about this.
    first = min(
        0.999,
        max(1e-3, correlations[1], correlations[1 : lags + 1].mean()) * (1 + 3 / lengths.mean()) + 2 / total,
    )
    decay = max(first, 1 - first / max(first, correlations[1 : span + 1].sum()))
    return Memory(first, decay, period, neighbours)


def _without_step(series: np.ndarray) -> np.ndarray:
    n, before = len(series), np.arange(1.0, len(series))
    gains = series.cumsum()[:-1] ** 2 * n / (before * (n - before))
    if gains.max() <= 20 * np.square(series).sum() / n:
        return series
    parts = np.split(series, [gains.argmax() + 1])
    return np.concatenate([part - part.mean() for part in parts]).round(9)


def _lagged_sums(series: np.ndarray, lags: int) -> tuple[float, float]:
    """The sum of each row times the `lags` before it, and that sum's variance if the rows are independent."""
    sums = series.cumsum() - series
    sums[lags:] -= sums[:-lags].copy()
    products = series * sums
    return products.sum() + lags * np.square(series).sum() / len(series), np.square(products).sum()


def _correlations(sets: list[np.ndarray]) -> np.ndarray:
    lags = max(2, min(map(len, sets)) // 2)
    sums = sum(np.fft.irfft(np.abs(np.fft.rfft(series, 2 * len(series))) ** 2)[:lags] for series in sets)
    return np.asarray(sums / max(sums[0], 1e-300))  # type: ignore[index]


def _without_cycle(series: np.ndarray, period: int) -> np.ndarray:
    phases = np.arange(len(series)) % period
    return (series - (np.bincount(phases, series) / np.bincount(phases))[phases]).round(9)


def _period(sets: list[np.ndarray], correlations: np.ndarray) -> int:
    """The shortest at which the correlation comes back from under zero, or 1."""
    later = correlations[: min(map(len, sets)) // 3].copy()
    later[: np.argmax(later < 0) if (later < 0).any() else len(later)] = 0
    if later.max() < max(correlations[1] / 2, 4 / math.sqrt(sum(map(len, sets)))):
        return 1
    peak = int(np.argmax(later > 0.9 * later.max()))

    def left_over(period: int) -> float:
        return sum(
            np.square(_without_cycle(series, period)).sum() / (len(series) - period) for series in sets
        )

    return min(range(max(2, peak - 1), peak + 3 + min(peak // 8, 30)), key=left_over)


def block_length(memories: list[Memory], n: int, m: int) -> int:
    lengths = np.unique(np.geomspace(1, n + m, 400).astype(int))
    losses = np.max([memory.loss(lengths) for memory in memories], 0)
    needed, wanted = (
        lengths[np.argmax(np.append(losses[:-1], 0) <= most)] for most in (LARGEST_LOSS, SMALL_LOSS)
    )
    period = max(memory.period for memory in memories)
    length = min(max(wanted, 2, (n + m) // MOST_BLOCKS), (n + m) // ENOUGH_BLOCKS, min(n, m) // 2)
    return int(period * max(length // period, math.ceil(needed / period)))
