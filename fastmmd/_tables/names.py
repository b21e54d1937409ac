"""What a column's name says of its values."""

import re

_BIRTHS = {"birth", "born", "dob", "birthday", "birthdate"}
_DATES = {"date", "datetime", *_BIRTHS}
_TIMES = {
    "time",
    "timestamp",
    "ts",
    "dt",
    "epoch",
    "unix",
    "created",
    "updated",
    "when",
    "at",
    "day",
    *_DATES,
}
_TICKS = {
    "t",
    "time",
    "timestamp",
    "step",
    "epoch",
    "period",
    "hour",
    "day",
    "week",
    "month",
    "quarter",
    "year",
}
_KEYS = {"id", "uuid", "guid", "key"}
_COUNTERS = {"index", "idx", "row", "no", "nr", "number", "unnamed"}
_SUBJECTS = {
    "subject",
    "patient",
    "participant",
    "customer",
    "client",
    "user",
    "person",
    "session",
    "account",
}
_AMOUNTS = {"age", "amount", "price", "cost", "total", "sum", "count", "score", "income", "salary", "revenue"}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def is_birth(name: str) -> bool:
    return not _BIRTHS.isdisjoint(_words(name))


def is_date(name: str) -> bool:
    return not _DATES.isdisjoint(_words(name))


def is_time(name: str) -> bool:
    return not _TIMES.isdisjoint(_words(name))


def is_tick(name: str) -> bool:
    """Such as "year", and not "response time"."""
    return "".join(_words(name)) in _TICKS


def is_key(name: str) -> bool:
    words = _words(name)
    return words[0] == "id" or words[-1] in _KEYS or "".join(words).removesuffix("id") in _SUBJECTS


def is_counter(name: str) -> bool:
    return _words(name)[-1] in _COUNTERS or not name.strip()


def is_amount(name: str) -> bool:
    return not _AMOUNTS.isdisjoint(_words(name))
