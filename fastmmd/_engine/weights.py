"""The weights of the pairs in a pair sum. Each kind gives the `BlockWeights` of the blocks AA, BB and AB."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .task import AB, Task
from .torch_compat import requires_gradient
from .value_checks import checked

_BLOCK_SIDES = ((0, 0), (1, 1), (0, 1))


class BlockWeights(NamedTuple):
    """One block's w_ij: the product of whichever parts are given."""

    left: Tensor | None = None
    right: Tensor | None = None
    left_groups: Tensor | None = None
    right_groups: Tensor | None = None
    matrix: Tensor | None = None

    def transposed(self) -> "BlockWeights":
        matrix = None if self.matrix is None else self.matrix.mT
        return BlockWeights(self.right, self.left, self.right_groups, self.left_groups, matrix)

    def tile(self, rows: slice, columns: slice, symmetric: bool = False) -> "BlockWeights":
        if self.matrix is None:
            spans = (rows, columns, rows, columns)
            return BlockWeights(*(p if p is None else p[:, s].contiguous() for p, s in zip(self, spans)))  # noqa: B905
        matrix = self.matrix[:, rows, columns]
        if symmetric:
            matrix = torch.lerp(matrix, self.matrix[:, columns, rows].mT, 0.5)
        return BlockWeights(matrix=matrix)

    def for_every_block(self) -> "PairWeights":
        left, right, left_groups, right_groups, matrix = self
        if left is None or right is None:
            return Uniform() if matrix is None else Shared(matrix)
        if left_groups is None or right_groups is None:
            return RankOne(left, right, left, right)
        return Groups(left, right, left_groups, right_groups)

    def dense(self) -> Tensor | None:
        """All of w, or None if it is all ones."""
        matrix = self.matrix
        if self.left is not None and self.right is not None:
            matrix = self.left.unsqueeze(2) * self.right.unsqueeze(1)
        if self.left_groups is not None and self.right_groups is not None:
            same = self.left_groups.unsqueeze(2) == self.right_groups.unsqueeze(1)
            matrix = same if matrix is None else matrix * same
        return matrix


class Uniform(NamedTuple):
    def block(self, block: int) -> BlockWeights:
        return _ONES


class RankOne(NamedTuple):
    """Float64 (batch, rows) weights of each set's rows: in the block ab, and in the set's own block."""

    a: Tensor
    b: Tensor
    a_own: Tensor
    b_own: Tensor

    def block(self, block: int) -> BlockWeights:
        return BlockWeights(self.a, self.b) if block == AB else BlockWeights(self[2 + block], self[2 + block])


class Groups(NamedTuple):
    """Float64 weights and int64 groups of each set's rows. Only pairs within a group count."""

    a: Tensor
    b: Tensor
    a_groups: Tensor
    b_groups: Tensor

    def block(self, block: int) -> BlockWeights:
        left, right = _BLOCK_SIDES[block]
        return BlockWeights(self[left], self[right], self[2 + left], self[2 + right])


class Shared(NamedTuple):
    """One float32 or float64 matrix for all blocks. It need not be symmetric."""

    matrix: Tensor

    def block(self, block: int) -> BlockWeights:
        return BlockWeights(matrix=self.matrix)


class Dense(NamedTuple):
    """A matrix for each block."""

    aa: Tensor
    bb: Tensor
    ab: Tensor

    def block(self, block: int) -> BlockWeights:
        return BlockWeights(matrix=self[block])


class Conditions(NamedTuple):
    """Stands for `Shared` weights, the W of these conditions under the task's `y_profile`. A route may solve
    for W within the call. It has no derivatives."""

    y: Tensor
    rates: Any
    ridge: Any


class Labels(NamedTuple):
    """Stands for the `Groups` of these int64 labels, in which a row weighs 1 / (its class's size + ridge)."""

    a: Tensor
    b: Tensor
    ridge: Any

    def explicit(self) -> Groups:
        ridge = self.ridge[0] if type(self.ridge) is tuple else self.ridge
        return Groups(1 / (_class_sizes(self.a) + ridge), 1 / (_class_sizes(self.b) + ridge), self.a, self.b)


def _class_sizes(labels: Tensor) -> Tensor:
    """For each row, the size of its class. Unlike `unique`, sorting does not synchronise."""
    ordered = labels.sort(1).values
    return (torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels)).double()


class Shares(NamedTuple):
    """Stands for the `RankOne` of these unchecked (batch, rows) weights, or None for equal ones, over sets
    whose rows of weight zero may hold anything. If they leave a set no pair, every row weighs zero. It has no
    derivatives."""

    a: Tensor | None
    b: Tensor | None

    def explicit(self, sets: Sequence[Tensor], batch_dims: int, self_pairs: bool) -> tuple[Any, Any, RankOne]:
        """The sets with finite padding, and the weights, which have derivatives."""
        shares, own, cleaned = [], [], []
        has_pairs: Any = None
        for name, given, rows in zip(("a_weights", "b_weights"), self, sets, strict=True):
            count = rows.shape[batch_dims]
            if given is None:
                shape = math.prod(rows.shape[:batch_dims]), count
                side = rows.new_full(shape, 1 / count, dtype=torch.float64)
                within = side if self_pairs else side * math.sqrt(count / (count - 1))
            else:
                side, within, enough = _normalised(name, given, self_pairs)
                has_pairs = enough if has_pairs is None else has_pairs & enough
                kept = (side > 0).reshape(*rows.shape[: batch_dims + 1], *[1] * (rows.ndim - batch_dims - 1))
                # Finite rows stay, as the gradient in their weights needs them.
                rows = rows.where(kept | rows.isfinite(), 0)
            shares.append(side)
            own.append(within)
            cleaned.append(rows)
        shares = [side * has_pairs for side in shares]
        own = shares if self_pairs else [side * has_pairs for side in own]
        return cleaned[0], cleaned[1], RankOne(a=shares[0], b=shares[1], a_own=own[0], b_own=own[1])


def _normalised(name: str, given: Tensor, self_pairs: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' weights between the sets and within their own, and whether they give any pair a weight."""

    def divisor(size: Tensor, message: str) -> Tensor:
        # Weights that learn would find their way to a loss of 0, so they are given none.
        return checked(size, size > 0, message) if requires_gradient(given) else size.where(size != 0, 1)

    weights = given.double()
    valid = (weights >= 0) & (weights < math.inf)
    weights = checked(weights, valid, f"{name} must be non-negative and finite")
    largest = weights.detach().amax(1, keepdim=True)
    weights = weights / divisor(largest, f"{name} require a gradient, so they must have a positive sum")
    shares = weights / weights.sum(1, keepdim=True).where(largest != 0, 1)
    if self_pairs:
        return shares, shares, largest > 0
    pairs = (shares * (shares.sum(1, keepdim=True) - shares)).sum(1, keepdim=True)
    message = f"{name} require a gradient, so unbiased=True needs two positive {name} to give a pair weight"
    return shares, shares / divisor(pairs, message).sqrt(), pairs > 0


PairWeights = Uniform | RankOne | Groups | Shared | Dense
AnyWeights = PairWeights | Conditions | Labels | Shares
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Uniform, RankOne, Groups, Shared, Dense, Conditions, Labels, Shares)
}
_ONES = BlockWeights()
UNIFORM = Uniform()


def counted_rows(weights: AnyWeights) -> tuple[Any, Any]:
    """The weights whose zeros mark the rows that a bandwidth from the data passes over, if there are any."""
    return (weights.a, weights.b) if isinstance(weights, RankOne) else (None, None)


def weights_of(task: Task, fields: Sequence[Any]) -> Any:
    kind = _KINDS[task.weights]
    return kind(*fields[: len(kind._fields)])
