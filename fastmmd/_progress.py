"""Progress bars for the commands. As a library, fastmmd prints nothing."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

_title: ContextVar[str | None] = ContextVar("title", default=None)


@contextlib.contextmanager
def shown(title: str | None) -> Iterator[None]:
    token = _title.set(title)
    try:
        yield
    finally:
        _title.reset(token)


def tracked(items: Sequence[Item]) -> Iterable[Item]:
    """The outermost loop of several steps gets the bar, once it has taken two seconds."""
    return items if len(items) < 2 or _title.get() is None else _with_bar(items)


def _with_bar(items: Sequence[Item]) -> Iterator[Item]:
    from tqdm import tqdm

    bar = tqdm(items, desc=_title.get(), leave=False, delay=2, mininterval=0.5)
    with shown(None):
        yield from bar
