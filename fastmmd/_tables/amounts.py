"""Numbers as people write them: with marks, signs, currencies and units."""

import unicodedata
from typing import Any

import numpy as np

from .cells import Cells, Conventions, respelled
from .columns import FORMS, NUMBER

MOST_UNITS = 20  # More are the letters of codes, such as "12A" and "7F".

# These patterns mean the same to Python and to Arrow.
_LETTER = "[A-Za-z°À-ɏͰ-ӿ一-鿿]"
_CURRENCY = "[" + "".join(c for c in map(chr, range(0x20D0)) if unicodedata.category(c) == "Sc") + "]"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_PLAIN = rf"(?:[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|[-+]?(?i:inf|infinity))"
_WITH_COMMA = "[^0-9]{0,5}[0-9.,' ]*,[0-9.,]+[^0-9]{0,5}"
# Letters before a number are a unit only if a space follows, as "A12" is a code.
_WITH_UNIT = (
    rf"^(?P<sign>[-+(]?)(?P<before>{_LETTER}{{0,3}}{_CURRENCY} ?|{_LETTER}{{2,3}}\.? )?(?P<inner>[-+]?)"
    rf"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9])?{_EXPONENT}) ?"
    rf"(?P<after>%|{_LETTER}{{0,3}}{_CURRENCY}|{_LETTER}{{1,3}}\.?)?(?P<end>[-)]?)$"
)
_DIGITS = {
    mark: rf"(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
    for mark, group in (".,", ",.")
}
_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}


def read_amounts(sets: list[Cells], conventions: Conventions) -> None:
    """A set may leave the decimal mark open that another shows."""
    marks, pieces = {}, {}
    for cells in sets:
        if len(plain := cells.unread(_PLAIN)):
            if cells.may_have_commas or len(cells.unread(_WITH_COMMA)):
                plain = plain[~plain.str.contains(".", regex=False)]
            cells.read(plain, plain.astype(float), NUMBER)
        # Only numbers with a decimal point have been read with fractions so far.
        marks[cells] = "." if (np.modf(cells.numbers)[0] > 0).any() else None
        if (found := _pieces_of(cells.unread(".{1,40}"))) is not None:
            pieces[cells], marks[cells] = found, evident_mark(found["digits"]) or marks[cells]
    for cells, found in pieces.items():
        alike = [mark for other, mark in marks.items() if mark and other.separator == cells.separator]
        mark = marks[cells] or conventions.decimal or next(iter(alike), cells.usual_mark)
        _read(cells, found[found["digits"].str.fullmatch(_DIGITS[mark or "."])], mark, conventions.strict)


def _pieces_of(texts: Any) -> Any:
    texts = respelled(texts, (("−", "-"), ("’", "'"), ('^[=\']"?|"$', "")))
    if not (len(texts) and len(texts := texts[texts.str.fullmatch(_WITH_UNIT)])):
        return None
    pieces = texts.str.extract(_WITH_UNIT).fillna("")
    return pieces[(pieces["sign"] == "(") == (pieces["end"] == ")")]


def evident_mark(digits: Any) -> str | None:
    """The decimal mark with which more of these cells are numbers, if there is one."""
    points, commas = (digits.str.fullmatch(_DIGITS[mark]).sum() for mark in ".,")
    return None if points == commas else "." if points > commas else ","


def _read(cells: Cells, pieces: Any, mark: str | None, strict: bool) -> None:
    if mark is None and strict:  # Every mark stands before exactly three digits.
        marked = pieces.index[pieces["digits"].str.contains("[.,]" if cells.separator == ";" else ",")]
        doubt = "a decimal mark or a thousands mark; give --decimal point or --decimal comma"
        cells.refuse(cells.texts[marked], [*pieces.index, *np.flatnonzero(~np.isnan(cells.numbers))], doubt)
    digits = pieces["digits"].str.replace("[.' ]" if mark == "," else "[,' ]", "", regex=True)
    numbers = digits.str.replace(",", ".").astype(float).to_numpy()
    negative = pieces["sign"].isin(["-", "("]) | (pieces["inner"] == "-") | (pieces["end"] == "-")
    after = pieces["after"]
    if after.isin(["", *_MAGNITUDES]).all():
        numbers, after = numbers * after.map(_MAGNITUDES).astype(float).fillna(1).to_numpy(), after.str[:0]
    if (units := pieces["before"].str.strip() + after).nunique() <= MOST_UNITS:
        cells.read(pieces, np.where(negative, -numbers, numbers) / np.where(after == "%", 100, 1), NUMBER)
        cells.units = {unit: units.index[units == unit] for unit in units.unique() if unit}


def merge_units(sets: list[Cells]) -> tuple[tuple[str, ...], str]:
    """A set's only unit means what the first set's plain numbers do, and each other unit is a form.

    Gives the names of all forms, and the unit that all sets write.
    """
    units = [set(cells.units) for cells in sets]
    apart = [own - implied if len(implied := units[0] or own) == 1 else own for own in units]
    names = sorted(set().union(*apart))
    for cells, own in zip(sets, apart, strict=True):
        for unit in own:
            cells.forms[cells.units[unit]] = len(FORMS) + names.index(unit)
    return (*FORMS, *names), min(units[0]) if all(len(own) == 1 for own in units) and not names else ""
