"""Lets a caller watch the engine: the routes that it takes, and the steps of its long loops."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

Step = TypeVar("Step")
Tracker = Callable[[Sequence[Any]], Iterable[Any]]

listeners: list[list[str]] = []  # Shared by all threads, as backward passes run on threads of their own.
_tracker: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def record(event: str) -> None:
    """A route's name, or "family:detail" for a Triton launch or a turn that the C++ loops took."""
    for events in listeners:
        events.append(event)


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    events: list[str] = []
    listeners.append(events)
    try:
        yield events
    finally:
        listeners[:] = [other for other in listeners if other is not events]


@contextlib.contextmanager
def tracking(tracker: Tracker | None) -> Iterator[None]:
    """The outermost loop of several steps takes them from `tracker(steps)`."""
    token = _tracker.set(tracker)
    try:
        yield
    finally:
        _tracker.reset(token)


def tracked(steps: Sequence[Step]) -> Iterable[Step]:
    tracker = _tracker.get() if len(steps) > 1 else None
    return steps if tracker is None else _outermost(tracker(steps))


def _outermost(steps: Iterable[Step]) -> Iterator[Step]:
    with tracking(None):
        yield from steps
