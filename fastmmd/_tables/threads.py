"""A table's columns, or the parts of one, on several threads."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

THREADED_ROWS, MOST_THREADS = 20_000, 8  # With fewer rows, threads would only wait for the interpreter.
Result = TypeVar("Result")


def in_threads(
    work: Callable[..., Result], *arguments: Iterable[Any], rows: int, costs: Sequence[int] = ()
) -> list[Result]:
    """As `map`, with the costliest first. A cell may be infinite, so NumPy's warnings are off.

    The work should make no large products of floats, as BLAS's own threads would then take the cores.
    """

    def quietly(each: tuple[Any, ...]) -> Result:
        with np.errstate(all="ignore"):
            return work(*each)

    calls = list(zip(*arguments, strict=True))
    if rows < THREADED_ROWS:
        return list(map(quietly, calls))
    order = np.argsort(costs)[::-1].tolist() or range(len(calls))
    with ThreadPoolExecutor(min(MOST_THREADS, torch.get_num_threads())) as pool:
        results = dict(zip(order, pool.map(quietly, (calls[place] for place in order)), strict=True))
    return [results[place] for place in range(len(calls))]
