"""Checks of plain numbers."""

import math
import numbers
from typing import Any

DENSE_ENTRIES = 1 << 30


def check_positive(name: str, value: Any) -> float:
    # Looking at the type first spares plain numbers the slow abstract check.
    if type(value) not in (int, float) and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a positive number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def check_count(name: str, value: Any, least: int) -> None:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_dense(what: str, entries: int, advice: str, limit: int = DENSE_ENTRIES) -> None:
    if entries > limit:
        raise ValueError(
            f"{what} needs a dense matrix of {entries:,} entries, past the limit of {limit:,}; {advice}"
        )
