"""The table of `rank`, in forms to read or to paste. Names stay text in each."""

import csv
import re
import sys
from typing import Any

from .._scoring.estimates import CONFIDENCE
from .toolkit import printable

FORMATS = ("text", "markdown", "latex", "csv")
HALVES = "(reference halves)"
# Each score's heading and number format.
SCORES = {
    "frechet": ("Fréchet", ".4g"),
    **{name: (name, ".3f") for name in ("precision", "recall", "density", "coverage", "copies")},
    "mode_count": ("mode count", ".4g"),
    "rrke": ("RRKE", ".3g"),
}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"},
    **{
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "é": r"\'e",
        "–": "--",
    },
}


def show(entries: list[dict[str, Any]], remarks: list[str], style: str) -> None:
    """For the forms that are pasted or parsed, the remarks go to the error stream, or in comments."""
    keys = [key for key in SCORES if key in entries[0]]
    if style == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["name", *(numbers := ["rows", "kid", "kid_stderr", *keys])])
        # A spreadsheet would run a cell that starts like a formula.
        writer.writerows(
            [re.sub(r"^(?=[-=+@\t\r])", "'", entry["name"]), *map(entry.get, numbers)] for entry in entries
        )
        print(*remarks, sep="\n", file=sys.stderr)
        return
    rows = [["model", "rows", "KID ± 95%", *(SCORES[key][0] for key in keys)]]
    for entry in entries:
        kid = f"{entry['kid']:.4g} ± {CONFIDENCE * entry['kid_stderr']:.2g}"
        cells = ("–" if entry.get(key) is None else format(entry[key], SCORES[key][1]) for key in keys)
        rows.append([printable(entry["name"], 1000), f"{entry['rows']:,}", kid, *cells])
    if style == "latex":
        head, *body = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows
        )
        lines = [
            rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
        ]
        lines += [f"% {remark}" for remark in remarks]
    elif style == "markdown":
        head, *body = ("| " + " | ".join([_escaped(row[0]), *row[1:]]) + " |" for row in rows)
        lines = [
            head,
            "| --- |" + " ---: |" * (len(rows[0]) - 1),
            *body,
            "",
            *(f"- {_escaped(remark)}" for remark in remarks),
        ]
    else:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        places = [
            "",
            *(str(place) if entry["name"] != HALVES else "" for place, entry in enumerate(entries, 1)),
        ]
        lines = [
            f"{place:<3}{row[0]:<{widths[0]}}"
            + "".join(cell.rjust(width + 2) for cell, width in zip(row[1:], widths[1:], strict=True))
            for place, row in zip(places, rows, strict=True)
        ]
        lines += ["", *remarks]
    print(*lines, sep="\n")


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", text)
