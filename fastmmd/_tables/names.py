"""What a column's name says of its values."""

import functools
import re
from collections.abc import Callable

_BIRTHS = "birth|born|dob|birthday|birthdate"
_DATES = f"date|datetime|{_BIRTHS}"
_SUBJECTS = "subject|patient|participant|customer|cust|client|user|person|session|account|visitor"
_RECORDS = "order|invoice|transaction|txn|ticket|event|record|case|item|product|device|trip|request|row"


@functools.lru_cache(64)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _has(words: str) -> Callable[[str], bool]:
    pattern = re.compile(rf"(?<!\w)(?:{words})(?!\w)")
    return lambda name: bool(pattern.search(_words(name)))


is_birth = _has(_BIRTHS)
is_date = _has(_DATES)
is_time = _has(f"time|timestamp|ts|dt|epoch|unix|created|updated|when|at|day|{_DATES}")
# Such as "year", and not "response time".
is_tick = _has("^(?:t|time(?: ?stamp)?|step|epoch|period|hour|day|week|month|quarter|year)$")
is_elapsed = _has("elapsed|frame|iteration|time m?s|^(?:secs?|seconds?|minute|ms)$")
is_subject = _has(f"^(?:{_SUBJECTS}) ?(?:id|no|nr|number)?$")
is_key = _has(
    f"^id|(?:id|uuid|guid|key)$|^(?:{_SUBJECTS}|[psuc]id)$|(?:{_SUBJECTS}|{_RECORDS}) ?(?:id|no|nr|number)$"
)
is_counter = _has("(?:index|idx|row|no|nr|number|unnamed)$|^$")
is_amount = _has("age|amount|price|cost|fee|total|sum|count|score|income|salary|revenue|duration|latency")
