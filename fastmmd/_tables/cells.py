"""One set's distinct cells of a column. pandas and Arrow work on them all at once."""

import contextlib
import functools
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .columns import DATE, NUMBER, TEXT, TIME


class Conventions(NamedTuple):
    """What settles cells that could be read two ways."""

    decimal: str | None = None  # "." or ","
    dates: str | None = None  # "dmy" or "mdy"
    strict: bool = False  # Stop at a doubt that nothing settles, where a flag could.
    coarsest: bool = True  # Round every set to the shortest float that any has been.


class Cells:
    """`numbers` has NaN for the `texts` that are nothing else so far. A series of numbers has no texts."""

    def __init__(self, source: str, series: Any, conventions: Conventions, as_written: bool) -> None:
        import pandas as pd

        self.source, self.series, attrs = source, series, series.attrs
        self.separator, self.usual_mark = attrs.get("separator", ","), attrs.get("decimal")
        self.may_have_commas = self.separator == ";" or conventions.decimal == ","
        self.units: dict[str, np.ndarray] = {}  # with the places of the cells in each
        self.texts: Any = None
        self.open: Any = ()  # the texts that may yet prove to be numbers, dates or times
        numbers, form = (None, TEXT) if as_written else self._typed()
        if numbers is None:
            self.cell_of_row, self.texts = _distinct_texts(series)
            self.numbers = np.full(len(self.texts), np.nan)
        elif (np.abs(numbers) >= 2**53).any():  # Floats would make neighbouring keys equal.
            self.cell_of_row, self.numbers = np.arange(len(numbers)), numbers.copy()
        else:
            self.cell_of_row, self.numbers = pd.factorize(numbers, use_na_sentinel=False)
        self.forms = np.full(len(self.numbers), form, np.int16)

    def _typed(self) -> tuple[np.ndarray | None, int]:
        """Its rows' numbers, if it holds them as such, or as text that Arrow takes for them."""
        import pandas as pd

        series = self.series
        if series.dtype.kind == "M" or isinstance(series.dtype, pd.PeriodDtype):
            moments = series if series.dtype.kind == "M" else series.dt.to_timestamp()
            return seconds(pd.to_datetime(moments, utc=True).astype("datetime64[us, UTC]")), DATE
        if series.dtype.kind == "m":
            return pd.to_timedelta(series).dt.total_seconds().to_numpy(float, na_value=np.nan), TIME
        if series.dtype.kind in "iuf":
            return series.to_numpy(float, na_value=np.nan), NUMBER
        if getattr(series.dtype, "storage", "") == "pyarrow" and not self.may_have_commas:
            import pyarrow as pa
            from pyarrow import compute

            texts = pa.array(series.array)
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                filled = compute.binary_length(texts).cast(pa.bool_())
                texts = compute.if_else(filled, texts, pa.nulls(1, texts.type)[0])
                texts[:20].cast(pa.float64())  # A cast that fails takes as long as one that does not.
                return texts.cast(pa.float64()).to_numpy(zero_copy_only=False), NUMBER
        return None, TEXT

    def unread(self, pattern: str) -> Any:
        """The cells of that pattern, by their places."""
        return self.open[self.open.str.fullmatch(pattern)] if len(self.open) else self.open

    def read(self, texts: Any, numbers: Any, form: int) -> None:
        if len(texts):
            self.numbers[texts.index], self.forms[texts.index] = numbers, form
            self.open = self.open[np.isnan(self.numbers[self.open.index])]

    def refuse(self, doubtful: Any, alike: Any, doubt: str) -> None:
        """Only where most rows are `alike`, as a few such cells among words may be anything."""
        filled = self.cell_of_row[(self.texts != "").to_numpy(bool)[self.cell_of_row]]
        if len(doubtful) and np.isin(filled, alike).mean() > 0.5:
            row = self.series.index[np.argmax(self.cell_of_row == doubtful.index[0])]
            where = f"{self.source}, row {row}: {doubtful.iloc[0]!r} in {self.series.name!r}"
            raise ValueError(f"{where} may have {doubt}")


def respelled(texts: Any, respellings: Sequence[tuple[str, str]]) -> Any:
    """Most columns need none, which one pass shows."""
    if len(texts) and texts.str.match(f".*?(?:{'|'.join(pattern for pattern, _ in respellings)})").any():
        for pattern, written in respellings:
            texts = texts.str.replace(pattern, written, regex=True)
    return texts


def seconds(moments: Any) -> np.ndarray:
    """Since 1970, of a pandas series of time stamps in UTC."""
    stamps = moments.dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.where(np.isnat(stamps), np.nan, stamps.astype(np.int64) / 1e6)


def _distinct_texts(series: Any) -> tuple[np.ndarray, Any]:
    import pandas as pd

    # Lists cannot be hashed, and True would be taken for 1.
    mixed = series.dtype.kind == "O" and pd.api.types.infer_dtype(series) not in ("string", "categorical")
    hashable = np.array(list(map(_as_text, series)), object) if mixed else series
    index, distinct = pd.factorize(hashable, use_na_sentinel=False)
    if not isinstance(series.dtype, pd.StringDtype):
        distinct = list(map(_as_text, distinct))
    texts = pd.Series(distinct, dtype="string").fillna("").str.strip()
    if (accented := texts.str.contains("[^\t-~]")).any():
        texts[accented] = texts[accented].map(functools.partial(unicodedata.normalize, "NFKC")).str.strip()
    return index, texts


def _as_text(cell: Any) -> str:
    import pandas as pd

    if isinstance(cell, list | tuple | np.ndarray):
        return str(np.asarray(cell, dtype=object).tolist())
    return "" if pd.isna(cell) is True else str(cell).encode(errors="replace").decode()
