"""What the kernels share: how rows are numbered, and the structs that most of them take.

The rows of a problem are numbered through its parts: `a`, then each draw of `b`. A block of rows never
crosses from one part into the next, so that its scale and its weights have one source. An index past the end
of a part is clamped to its last row, and given no weight.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)


def constant(value: Any) -> Any:
    """A constant of the compiled code. The interpreter cannot put a `constexpr` to the left of a tensor."""
    return value if INTERPRETED else tl.constexpr(value)


def _is_given(struct: Any, _semantic: Any = None) -> Any:
    """`struct is not None`, which Triton 3.6 cannot say of a struct that itself holds a None or a name."""
    return constant((struct.value if isinstance(struct, tl.constexpr) else struct) is not None)


is_given = _is_given if INTERPRETED else tl.core.builtin(_is_given)


class Batch(NamedTuple):
    """The sets of all problems."""

    a: Any
    b: Any
    n: Any
    part_rows: Any  # of each draw in `b`
    draws: Any  # 0 for a set against itself
    vectors: Any  # in a row
    vector_width: Any  # constant: 4 where that many features can be loaded at once, and else 1
    problems: Any  # their number, if `a` has one row and `b` lies as (rows, problems, features); else None


class Sets(NamedTuple):
    """Inside a program: one problem's rows."""

    a: Any
    b: Any
    n: Any
    part_rows: Any
    count: Any  # of all rows
    features: Any
    row_stride: Any


class Numbers(NamedTuple):
    """A few float64 numbers for each problem. One of the two is None."""

    constants: Any  # their bits
    pointer: Any


class Window(NamedTuple):
    """Some rows against some columns, as a (batch, splits, rows, columns) matrix. The splits add up."""

    pointer: Any
    first_row: Any
    rows: Any
    first_column: Any
    columns: Any
    splits: Any
    most_splits: Any  # constant
    mirrored: Any  # constant: the rows are the columns, so one triangle is a copy of the other


@triton.jit
def sets_at(batch: Batch, a_ptr: tl.tensor, b_ptr: tl.tensor, problem: tl.tensor) -> Sets:
    """A problem's rows in two tensors of the sets' shapes."""
    m, features = batch.part_rows * batch.draws, batch.vectors * batch.vector_width
    if batch.problems is None:
        b, row_stride = b_ptr + problem * m * features, features
    else:
        b, row_stride = b_ptr + problem * features, batch.problems.to(tl.int64) * features
    a = a_ptr + problem * batch.n * features
    return Sets(a, b, batch.n, batch.part_rows, batch.n + m, features, row_stride)


@triton.jit
def sets_of(batch: Batch, problem: tl.tensor) -> Sets:
    return sets_at(batch, batch.a, batch.b, problem)


@triton.jit
def problem_and_program(programs: tl.tensor) -> tuple:
    """Of a grid with this many programs for each problem."""
    return (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs


@triton.jit
def part_bounds(sets: Sets, part: tl.tensor) -> tuple:
    """The number of a part's first row, and how many it has."""
    first = tl.where(part == 0, 0, sets.n + (part - 1) * sets.part_rows)
    return first, tl.where(part == 0, sets.n, sets.part_rows)


@triton.jit
def row_pointers(sets: Sets, rows: tl.tensor) -> tl.tensor:
    in_a = rows < sets.n
    local = tl.where(in_a, rows, rows - sets.n)
    return tl.where(in_a, sets.a, sets.b) + local.to(tl.int64) * sets.row_stride


@triton.jit
def part_pointers(sets: Sets, first: tl.tensor, local: tl.tensor) -> tl.tensor:
    """As `row_pointers`, with fewer instructions, for rows of the part that starts at `first`."""
    return row_pointers(sets, first) + local.to(tl.int64) * sets.row_stride


@triton.jit
def scattered(sets: Sets, order: tl.tensor) -> tl.tensor:
    """Rows at golden-ratio steps, which no period in the data can match."""
    return ((order * 40503 % 65536).to(tl.int64) * sets.count >> 16).to(tl.int32)


@triton.jit
def ranks_of(scores: tl.tensor) -> tl.tensor:
    """0 for the largest, with ties in their order."""
    order = tl.arange(0, scores.shape[0])
    tied = (scores[None, :] == scores[:, None]) & (order[None, :] < order[:, None])
    return tl.sum(((scores[None, :] > scores[:, None]) | tied).to(tl.int32), 1)


@triton.jit
def median_of_three(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(third, tl.minimum(first, second)), tl.maximum(first, second))


@triton.jit
def decoded(bits: tl.tensor) -> tl.tensor:
    """A float64 argument. It travels as bits, as Triton would round a float."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def number_of(numbers: Numbers, problem: tl.tensor, COUNT: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    if numbers.pointer is None:
        number = decoded(numbers.constants[INDEX])
    else:
        number = tl.load(numbers.pointer + problem * COUNT + INDEX)
    return number


@triton.jit
def window_pointers(
    window: Window, problem: tl.tensor, split: tl.tensor, i: tl.tensor, j: tl.tensor
) -> tl.tensor:
    start = window.pointer + (problem * window.splits + split) * window.rows * window.columns
    return start + ((i - window.first_row) * window.columns + (j - window.first_column))


@triton.jit
def read_window(window: Window, problem: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    total = tl.load(window_pointers(window, problem, 0, i, j))
    # Unrolled, so that the loads are in flight together.
    for split in tl.static_range(1, window.most_splits):
        total += tl.load(window_pointers(window, problem, split, i, j), split < window.splits, 0.0)
    return total


@triton.jit
def is_last_to_arrive(counter_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the one program that may read what all have written, with volatile loads. It then sets the
    counter back to zero."""
    tl.debug_barrier()
    last = tl.atomic_add(counter_ptr, 1.0) == programs - 1
    tl.store(counter_ptr, 0.0, last)
    return last
