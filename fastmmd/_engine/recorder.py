"""Notes what the engine does, for the tests and for `python -m fastmmd check`."""

import contextlib
from collections.abc import Iterator

listeners: list[list[str]] = []  # Shared by all threads, as backward passes run on threads of their own.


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
