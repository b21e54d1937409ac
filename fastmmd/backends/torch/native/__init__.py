"""Fused C++ loops for x86 processors, compiled at install time. Without them, `library` is None."""

import ctypes
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from ...interface import AA, PairSum, PairSumResult, cancellation_limit

MOST_ROWS = 320  # of both sets together; from here on, matrix products beat direct differences
MOST_SOLVE_ROWS = 128
FEW_PROBLEMS = 4  # more small ones are faster side by side than one after another
LEAST_WORK = 1 << 15  # below which a problem counts as small


class _Array:
    """Hands a tensor's memory to C, and None as a null pointer."""

    def __init__(self, *dtypes: torch.dtype) -> None:
        self.dtypes = dtypes

    def from_param(self, tensor: Tensor | None) -> ctypes.c_void_p | None:
        if tensor is None:
            return None
        if not (tensor.dtype in self.dtypes and tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
            raise TypeError(f"needs a plain, contiguous CPU tensor of {self.dtypes}")
        return ctypes.c_void_p(tensor.data_ptr())


_TYPES = {
    "flag": ctypes.c_bool,
    "int": ctypes.c_int,
    "size": ctypes.c_int64,
    "real": ctypes.c_double,
    "f32": _Array(torch.float32),
    "f64": _Array(torch.float64),
    "rows": _Array(torch.float32, torch.float64),
}
_SIGNATURES = {
    "pair_sum": "flag rows rows size size size int rows rows rows "
    "f64 f64 f64 size flag flag real f64 rows rows",
    "gram": "flag rows rows size size size f64 size flag rows",
    "distance_tile": "f32 f32 f32 f32 f32 size size size flag real size f64",
    "weigh_tile": "f32 f32 size size f64 f64 size",
    "ridge_solve": "f64 f64 size size size size f64 size real f64",
}


def load(instruction_set: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__name__}._{instruction_set.lower()}")
    if spec is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    for name, signature in _SIGNATURES.items():
        getattr(loaded, f"fastmmd_{name}").argtypes = [*map(_TYPES.get, signature.split()), ctypes.c_int]
    loaded.fastmmd_weigh_tile.restype = ctypes.c_double
    return loaded


library = load(torch.backends.cpu.get_cpu_capability())


def _call(name: str, *arguments: object) -> float:
    return getattr(library, f"fastmmd_{name}")(*arguments, torch.get_num_threads())


def suits(a: Tensor, b: Tensor) -> bool:
    """Whether these problems gain from `pair_sum` and `gram`, which take them one after another."""
    (problems, n, features), m = a.shape, b.shape[1]
    worth_a_call = problems <= FEW_PROBLEMS or n * m * (features + 32) >= LEAST_WORK
    return library is not None and a.is_cpu and n + m <= MOST_ROWS and worth_a_call


def suits_solve(y: Tensor) -> bool:
    return library is not None and y.is_cpu and y.shape[1] <= MOST_SOLVE_ROWS


def pair_sum(task: PairSum, problem: int, float32: bool) -> PairSumResult:
    """One problem's result, with self-pairs. If float32 is not enough, the loops redo it in float64."""

    def part(tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[0] == 1 else tensor[problem]

    def weights(block: int) -> Tensor | None:
        if block not in task.blocks:
            return None
        if task.dense is not None:
            return part(task.dense[block])
        return task.weights(block, problem, slice(None), slice(None))

    a, b = task.sets
    n, m, features = a.shape[1], 0 if list(task.blocks) == [AA] else b.shape[1], a.shape[2]
    sums = task.gammas.new_empty(1, 3, 1)
    gradients = [
        rows.new_empty(1, *rows.shape[1:]) if wanted else None
        for rows, wanted in zip(task.sets, task.wanted, strict=True)
    ]
    _call(
        "pair_sum",
        *(a.dtype == torch.float64, part(a), part(b), n, m, features),
        *(sum(1 << block for block in task.blocks), *map(weights, range(3)), part(task.scales)),
        *(part(task.gammas), part(task.slopes).contiguous(), task.gammas.shape[1], task.self_pairs),
        *(float32, 0 if task.precision == "tf32" else cancellation_limit(n + m), sums, *gradients),
    )
    return PairSumResult(sums, gradients)


def gram(a: Tensor, b: Tensor | None, gammas: Tensor, float32: bool) -> Tensor:
    problems, n, features = a.shape
    result = a.new_empty(problems, n, n if b is None else b.shape[1])
    for index in range(problems):
        sets = (a.dtype == torch.float64, a[index], None if b is None else b[index])
        mixture = (gammas[index], gammas.shape[1])
        _call("gram", *sets, *result.shape[1:], features, *mixture, float32, result[index])
    return result


def distance_tile(
    tile: Tensor,
    a: Tensor,
    b: Tensor,
    diagonal: bool,
    norms: tuple[Tensor, Tensor] | None = None,
    near_share: float = 0,
    most_near: int = 0,
) -> tuple[float, float, int]:
    """Fill the tile with squared distances, and return their bounds and the number of near pairs.

    With `norms` it starts from the products in the tile, and redoes up to `most_near` near pairs, or none.
    """
    bounds = torch.empty(3, dtype=torch.float64)
    operands = (tile, a, b, *norms) if norms else (tile, a, b.T.contiguous(), None, None)
    _call("distance_tile", *operands, *tile.shape, a.shape[1], diagonal, near_share, most_near, bounds)
    low, high, near = bounds.tolist()
    return low, high, int(near)


def weigh_tile(
    distances: Tensor, weights: Tensor | None, gammas: Sequence[float], factors: Sequence[float] | None
) -> float:
    """Σ w · k over the tile. Given `factors`, it also overwrites the distances with w · Σ factor · k."""
    if not gammas:
        distances.zero_()
        return 0.0
    table = torch.tensor([gammas, factors or gammas], dtype=torch.float64)
    weights = None if weights is None else weights.contiguous()
    mixture = (table[0], None if factors is None else table[1], len(gammas))
    return _call("weigh_tile", distances, weights, *distances.shape, *mixture)


def ridge_solve(y: Tensor, rhs: Tensor | None, gammas: Tensor, ridge: float) -> Tensor:
    result = y.new_empty(*y.shape[:2], y.shape[1] if rhs is None else rhs.shape[2])
    _call("ridge_solve", y, rhs, *y.shape, result.shape[2], gammas, gammas.shape[1], ridge, result)
    return result
