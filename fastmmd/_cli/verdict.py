"""What `test` makes of a test's findings, in words and as JSON."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

from .._drift.separation import Separation, separation, separation_of_content
from .._drift.two_sample import JOINT_SHARE, Findings, is_undecided
from .._engine.task import Options
from .._inputs import random_source
from .._losses.bandwidths import bind
from .._tables.changes import CONTENT
from .._tables.relations import most_changed_pair
from ..kernels import Gaussian
from .sets import Loaded, features_note
from .table_sets import Tables
from .toolkit import printable

TYPICAL, SHOWN_ROWS, SHOWN_COLUMNS, SHOWN_CHANGES = 8, 5, 6, 20
LEAST_TYPICAL_SIZE = 0.1  # Under this, the rows most typical of a side are just its outliers.


class Verdict:
    def __init__(
        self, args: argparse.Namespace, findings: Findings, tables: Tables | None, sets: list[Loaded]
    ) -> None:
        self.args = args
        self.findings = findings
        self.result = findings.result
        self.tables = tables
        self.sets = sets
        self.paths = args.a, args.b
        self.counts = findings.splits.n, len(findings.splits.unit_of_row) - findings.splits.n
        self.unshared = tables.table.unshared if tables else {}
        undecided = is_undecided(findings, args.level)
        self.differ = self.result.pvalue <= args.level and not undecided
        self.changed = [
            column for column in self.result.columns if self.differ and column.pvalue <= args.level
        ]
        self.shared = [name for name, _ in self.result.columns if name not in self.unshared]
        self.pair = None
        if tables and self.differ and not self.changed and findings.joint_pvalue <= args.level:
            self.pair = most_changed_pair(tables.table)
        large = not args.min_size or bool(self.unshared) or self._least_size() > args.min_size
        self.drift = None if undecided else self.differ and large

    def _least_size(self) -> float:
        """That the largest change surely has, at the test's level."""
        sizes = [size for column in self.changed for size in self.findings.changes[column.name].sizes]
        tried = max(1, sum(len(change.sizes) for change in self.findings.changes.values()))
        bounds = [size.at_least(self.args.level * (1 - JOINT_SHARE) / tried) for size in sizes]
        if self.findings.separation:
            bounds.append(
                self.findings.separation.size.at_least(self.args.level * (JOINT_SHARE if self.tables else 1))
            )
        return max(bounds, default=0.0)

    @functools.cached_property
    def shown_columns(self) -> list[str]:
        return list(
            self.pair or [name for name, _ in self.changed if name not in self.unshared][:SHOWN_COLUMNS]
        )

    @functools.cached_property
    def separation(self) -> Separation | None:
        """For a table, by the columns that changed alone, as the others would only add noise."""
        if not (self.tables and self.shown_columns):
            return self.findings.separation
        table = self.tables.table
        splits = self.findings.splits
        source = random_source(self.args.seed)
        if self.findings.changes[first := self.shown_columns[0]].description.startswith(CONTENT):
            return self.separation_of_text(table.columns[table.names.index(first)])
        take = functools.partial(table.take, names=self.shown_columns)
        options = Options()
        kernel = Gaussian([0.5 * len(self.shown_columns) ** 0.5, len(self.shown_columns) ** 0.5])
        return separation(
            bind(kernel, [take(splits.kernel_rows[0, :2])[None]], options), take, splits, source, options
        )

    def separation_of_text(self, column: Any) -> Separation:
        return separation_of_content(column, self.findings.splits, random_source(self.args.seed))

    @functools.cached_property
    def typical(self) -> list[list[int]]:
        """The places of the rows most typical of each side; none where they would not mean anything."""
        apart = self.separation
        if not (
            self.differ and apart and apart.size.value > LEAST_TYPICAL_SIZE and apart.size.at_least(0.2) > 0
        ):
            return [[], []]
        orders = (
            (sign * heights).argsort(descending=True, stable=True)
            for sign, heights in zip((1, -1), apart.heights, strict=True)
        )
        return [rows[order[:TYPICAL]].tolist() for rows, order in zip(apart.rows, orders, strict=True)]

    def _labels(self, side: int) -> list[Any]:
        rows = self.typical[side]
        if self.tables:
            return self.tables.cells(side, rows, []).index.tolist()
        files = self.sets[side].files
        return [str(files[row]) for row in rows] if files else rows

    def _notes(self) -> list[str]:
        notes = [*self.tables.notes, *self.tables.table.notes(with_partial=False)] if self.tables else []
        if features := features_note(self.sets):
            notes.append(f"Features: {features}.")
        return [*notes, *filter(None, [self.findings.capped])]

    def as_json(self) -> dict[str, Any]:
        report = {
            "pvalue": self.result.pvalue,
            "statistic": self.result.statistic,
            "rows": list(self.counts),
            "drift": self.drift,
            "typical": {"a": self._labels(0), "b": self._labels(1)},
            "size": self.result.size,
            "notes": [*filter(None, [self.findings.permuted]), *self._notes()],
        }
        if self.tables:
            columns = [column._asdict() for column in self.result.columns]
            report |= {"columns": columns, "left_out": self.tables.table.partly_compared, "pair": self.pair}
        return report

    def lines(self) -> Iterator[str]:
        a, b = map(printable, self.paths)
        evidence = (
            f"p = {self.result.pvalue:.3g}; "
            + (f"size {self.result.size:.2f}; " if self.differ else "")
            + "{:,} and {:,} rows".format(*self.counts)
        )
        partly = self.tables.table.partly_compared if self.tables else {}
        if self.drift is None:
            yield (
                f"The rows of {a} and {b} are too few to tell whether they differ: "
                f"no p-value could reach {self.args.level:g}."
            )
        elif not self.differ:
            yield (
                f"No difference was found between {a} and {b}{', in what was compared' * bool(partly)} "
                f"({evidence})."
            )
        elif self.drift:
            yield f"{a} and {b} differ ({evidence})."
        else:
            yield (
                f"No change between {a} and {b} is surely larger than --min-size {self.args.min_size:g}, "
                f"though they are not the same ({evidence})."
            )
        if self.findings.permuted:
            yield self.findings.permuted + " If the rows are independent, give --block 1." * (
                self.drift is None
            )
        if self.changed:
            yield ""
            yield (
                f"Columns that changed (size from 0 to 1; p corrected for {len(self.result.columns)} "
                "columns):"
            )
            for column in self.changed[:SHOWN_CHANGES]:
                yield (
                    f"  {printable(repr(column.name), 100)}: {column.change} (size {column.size:.2f}, p "
                    f"= {column.pvalue:.3g})"
                )
            if len(self.changed) > SHOWN_CHANGES:
                yield f"  and {len(self.changed) - SHOWN_CHANGES} more, which --json lists"
        elif self.pair:
            yield ""
            yield "No single column stands out. The relation between {!r} and {!r} changed most.".format(
                *self.pair
            )
        elif self.tables and self.differ:
            yield ""
            yield "No single column stands out."
        if partly:
            yield ""
            yield "Not compared in full:"
            yield from (f"  {name!r}: {why}." for name, why in partly.items())
        if notes := self._notes():
            yield ""
            yield "Notes:"
            yield from (f"  {note}" for note in notes)
        for side, path in enumerate((a, b)):
            if self.typical[side]:
                yield from self._typical_lines(side, path)

    def _typical_lines(self, side: int, path: str) -> Iterator[str]:
        if not self.tables:
            labels = self._labels(side)
            yield ""
            yield (
                f"Most typical of {path}: "
                f"{'rows ' * isinstance(labels[0], int)}{', '.join(map(printable, labels))}"
            )
            return
        names = self.shown_columns or self.shared[:SHOWN_COLUMNS]
        cells = self.tables.cells(side, self.typical[side], names).astype(str).drop_duplicates()[:SHOWN_ROWS]
        most = max(24, 100 // len(names))
        rows = [["row", *(printable(name, most) for name in names)]]
        rows += [
            [str(number), *(printable(cell, most) for cell in row)]
            for number, *row in cells.itertuples(name=None)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield ""
        yield f"Rows most typical of {path}:"
        yield from (
            "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in rows
        )
