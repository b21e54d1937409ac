"""Scorecards as a table, in forms to read or to paste. Names stay text in each."""

import csv
import re
import sys
from typing import Any

from .._scoring.estimates import CONFIDENCE
from .toolkit import printable, printable_line

FORMATS = ("text", "markdown", "latex", "csv")
HALVES = "(reference halves)"
# Each score's heading and number format.
SCORES = {
    "rows": ("rows", ","),
    "kid": ("KID ± 95%", ".4g"),
    "frechet": ("Fréchet", ".4g"),
    **{name: (name, ".3f") for name in ("precision", "recall", "density", "coverage", "copies")},
    "mode_count": ("mode count", ".4g"),
    "rrke": ("RRKE", ".3g"),
    "mmd2": ("MMD²", ".3g"),
    "distance_ratio": ("distance ratio", ".2f"),
    "own_image_share": ("own image", ".2f"),
    "inception_score": ("Inception Score", ".2f"),
    "inception_score_std": ("its deviation", ".2f"),
}
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "²": "$^2$",
    "é": r"\'e",
    "–": "--",
}
Entry = dict[str, Any]  # a `name`, and a scorecard's scores


def show(entries: list[Entry], remarks: list[str], style: str) -> None:
    """For the forms that are pasted or parsed, the remarks go to the error stream, or in comments."""
    remarks = list(map(printable_line, remarks))
    if style == "csv":
        _write_csv(entries)
        print(*remarks, sep="\n", file=sys.stderr)
    elif style == "latex":
        print(_latex(entries), *(f"% {remark}" for remark in remarks), sep="\n")
    elif style == "markdown":
        print(markdown(entries), "", *(f"- {_escaped(remark)}" for remark in remarks), sep="\n")
    else:
        print(_text(entries), "", *remarks, sep="\n")


def _cells(entries: list[Entry]) -> list[list[str]]:
    """The headings, and a row for each entry."""
    keys = [key for key in SCORES if any(key in entry for entry in entries)]

    def cell(entry: Entry, key: str) -> str:
        if entry.get(key) is None:
            return "–"
        error = f" ± {CONFIDENCE * entry['kid_stderr']:.2g}" if key == "kid" else ""
        return format(entry[key], SCORES[key][1]) + error

    body = [[printable(entry["name"], 1000), *(cell(entry, key) for key in keys)] for entry in entries]
    return [["model", *(SCORES[key][0] for key in keys)], *body]


def _write_csv(entries: list[Entry]) -> None:
    keys = [key for key in SCORES if any(key in entry for entry in entries)]
    keys[2:2] = ["kid_stderr"] * ("kid" in keys)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["name", *keys, "features"])
    for entry in entries:  # A spreadsheet would run a cell that starts like a formula.
        name, features = (
            re.sub(r"^(?=[-=+@])", "'", printable_line(text))
            for text in (entry["name"], entries[0]["features"])
        )
        writer.writerow([name, *map(entry.get, keys), features])


def _latex(entries: list[Entry]) -> str:
    rows, escapes = _cells(entries), str.maketrans(_LATEX)
    head, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def markdown(entries: list[Entry]) -> str:
    rows = _cells(entries)
    head, *body = ("| " + " | ".join([_escaped(row[0]), *row[1:]]) + " |" for row in rows)
    return "\n".join([head, "| --- |" + " ---: |" * (len(rows[0]) - 1), *body])


def _text(entries: list[Entry]) -> str:
    rows = _cells(entries)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    places = ["", *(str(place) * (entry["name"] != HALVES) for place, entry in enumerate(entries, 1))]
    lines = []
    for place, (name, *cells) in zip(places, rows, strict=True):
        numbers = (cell.rjust(width + 2) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append(f"{place:<3}{name:<{widths[0]}}{''.join(numbers)}")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", text)
