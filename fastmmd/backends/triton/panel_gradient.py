"""The gradient at large D: a panel of coefficients times the rows, so distances are computed only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import PEAK_SHARE
from .distances import Rows, clamped_rows
from .launch import ceil_div, configure, dot_precision, launch

TARGET_PROGRAMS = 512
MOST_SPLITS = 8
PEAK = tl.constexpr(PEAK_SHARE)


@triton.jit(do_not_specialize=["n", "m", "top", "left", "splits"])
def panel_gradient_kernel(
    panel_ptr: tl.tensor, own_ptr: tl.tensor, other_ptr: tl.tensor, factors_ptr: tl.tensor,
    gradient_ptr: tl.tensor, mass_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, features: tl.tensor, panel_side: tl.tensor,
    top: tl.tensor, height: tl.tensor, left: tl.tensor, width: tl.tensor, splits: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
    TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # Adds factor · (r_i z_i − Σ_j C_ij z_j) over one share of the panel's columns.
    # gradient: (problems, splits, n, features); mass: (problems, splits, n)
    slices, down = tl.cdiv(features, FEATURES), tl.cdiv(height, ROWS)
    plane = tl.program_id(0) // (slices * down)
    problem, split = plane // splits, plane % splits
    rows = tl.program_id(0) // slices % down * ROWS + tl.arange(0, ROWS)
    feature = tl.program_id(0) % slices * FEATURES + tl.arange(0, FEATURES)[None, :]
    panel_ptr += problem.to(tl.int64) * panel_side * panel_side

    products = tl.zeros((ROWS, FEATURES), tl.float32)
    pull, mass = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float32)
    peak = tl.zeros_like(mass)
    for first in range(split * COLUMNS, width, splits * COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        if TRANSPOSED:
            place = columns[None, :] * panel_side + rows[:, None]
        else:
            place = rows[:, None] * panel_side + columns[None, :]
        coefficients = tl.load(panel_ptr + place, (rows[:, None] < height) & (columns[None, :] < width), 0.0)
        other_rows = clamped_rows(problem, left + columns, m)
        other = tl.load(other_ptr + other_rows[:, None] * features + feature, feature < features, 0.0)
        products = tl.dot(coefficients, other, products, input_precision=PRECISION)
        pull += tl.sum(coefficients, 1).to(tl.float64)
        mass += tl.sum(tl.abs(coefficients), 1)
        peak = tl.maximum(peak, tl.max(tl.abs(coefficients), 1))

    factor = tl.load(factors_ptr + problem).to(tl.float32)
    inside = (rows[:, None] < height) & (feature < features)
    own = tl.load(own_ptr + clamped_rows(problem, top + rows, n)[:, None] * features + feature, inside, 0.0)
    targets = clamped_rows(plane, top + rows, n)
    gradient_ptr += targets[:, None] * features + feature
    gradient = tl.load(gradient_ptr, inside) + factor * (pull.to(tl.float32)[:, None] * own - products)
    keeps_mass = rows < tl.where(tl.program_id(0) % slices == 0, height, 0)
    mass = tl.load(mass_ptr + targets, keeps_mass) + tl.abs(factor) * (mass + peak * PEAK)
    tl.debug_barrier()  # Several threads may hold one element: all must read it before one writes it.
    tl.store(gradient_ptr, gradient, inside)
    tl.store(mass_ptr + targets, mass, keeps_mass)


class PanelGradient:
    """One set's gradient, summed over panels. Short rows give few programs, so columns are split as well."""

    def __init__(self, own: Rows, panel_side: int, precision: str) -> None:
        problems, count, features = own.centred.shape
        self.own, self.precision = own, dot_precision(precision, own.centred.device)
        self.config = configure("panel_gradient", "dot", own.centred.device)
        self.slices = ceil_div(features, self.config.tiles.features)
        programs = problems * ceil_div(min(count, panel_side), self.config.tiles.rows) * self.slices
        useful = ceil_div(panel_side, 2 * self.config.tiles.columns)
        self.splits = max(1, min(MOST_SPLITS, useful, TARGET_PROGRAMS // programs))
        self.gradient = own.centred.new_zeros(problems, self.splits, count, features)
        self.mass = own.centred.new_zeros(problems, self.splits, count)

    def add(
        self, panel: Tensor, rows: slice, other: Rows, columns: slice, factors: Tensor, transposed: bool
    ) -> None:
        problems, count, features = self.own.centred.shape
        height, width = rows.stop - rows.start, columns.stop - columns.start
        launch(
            panel_gradient_kernel, self.config,
            problems * self.splits * ceil_div(height, self.config.tiles.rows) * self.slices,
            panel, self.own.centred, other.centred, factors, self.gradient, self.mass,
            count, other.centred.shape[1], features, panel.shape[1], rows.start, height, columns.start, width,
            self.splits, TRANSPOSED=transposed, PRECISION=self.precision,
        )  # fmt: skip

    def finish(self) -> tuple[Tensor, Tensor]:
        """The gradient, and for each problem the size of the terms that went into it."""
        terms = torch.linalg.vector_norm(self.mass.sum(1) * self.own.norms.sqrt(), dim=1)
        return self.gradient.squeeze(1) if self.splits == 1 else self.gradient.sum(1), terms
