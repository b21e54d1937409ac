"""Steers the plan for a while, to try one route or one tuning."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _express
from ..backends import dispatch


@contextlib.contextmanager
def forced(place: torch.device, without: Iterable[str] = (), **facts: Any) -> Iterator[None]:
    """Plan `without` some routes, for a `Device` with these `facts` changed. Not thread-safe."""
    before = dispatch.describe, dispatch.avoided, _express.calls
    device, names = dispatch.describe(place)._replace(**facts), frozenset(without)
    dispatch.describe, dispatch.avoided, _express.calls = lambda place: device, lambda: names, {}  # type: ignore[assignment]
    try:
        yield
    finally:
        dispatch.describe, dispatch.avoided, _express.calls = before
