from torch import Tensor

from . import _ops
from ._bandwidths import PAPER_SIGMAS, Sigmas, to_gammas
from ._inputs import Array, check_dense, check_options, sample_sets


def rbf_gram(
    a: Array,
    b: Array | None = None,
    *,
    sigmas: Sigmas = PAPER_SIGMAS,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The n × m matrix of k(a_i, b_j) = Σ_σ exp(−‖a_i − b_j‖² / 2σ²); without `b`, that of `a` with itself.

    The result may have up to 2³⁰ entries.
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=a, b=b)
    n, m = sets[0].shape[1], sets[-1].shape[1]
    check_dense("rbf_gram", sets[0].shape[0] * n * m, "pass fewer rows at a time")
    gammas = to_gammas("sigmas", sigmas, sets, options)
    return layout.restore(_ops.gram(sets[0], None if b is None else sets[1], gammas, options), n, m)
