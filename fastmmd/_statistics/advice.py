"""Warnings about settings with which a loss teaches nothing. Each is given once, and none synchronises."""

import warnings

import numpy as np
import torch
from torch import Tensor

from .._engine.primitive import is_eager
from .._engine.torch_compat import run_while_tracing
from .._inputs import flat
from .bandwidths import PAPER_SIGMAS

# Beyond these distances between rows, every default Gaussian is within 1e-4 of 1, or within 1e-7 of 0.
SHORTEST, LONGEST = 0.014 * min(PAPER_SIGMAS), 5.7 * max(PAPER_SIGMAS)
PROBED_ROWS = 16

warned: set[str] = set()


@run_while_tracing
def warn_once(topic: str, message: str) -> None:
    if topic not in warned:
        warned.add(topic)
        warnings.warn(message, stacklevel=4)


def check_default_scale(a: Tensor, b: Tensor, batch_dims: int) -> None:
    if not a.is_cpu or "scale" in warned or not is_eager((a, b)):
        return
    # One pair at a useful distance settles it, at almost no cost.
    problem = (0,) * batch_dims
    first, last = a.numpy(force=True)[(*problem, 0)], b.numpy(force=True)[(*problem, -1)]
    step = first - last.reshape(first.shape)
    if SHORTEST**2 < np.vdot(step, step) < LONGEST**2:
        return
    sets = [flat(rows.detach(), batch_dims)[0] for rows in (a, b)]
    probes = [rows[:: -(-len(rows) // PROBED_ROWS)].double() for rows in sets]
    distances = torch.pdist(torch.cat(probes))
    distances = distances[distances > 0]
    if len(distances) > 2 and (distances.max() < SHORTEST or LONGEST < distances.quantile(0.1) < torch.inf):
        warn_once(
            "scale",
            f"rows lie about {distances.median():.3g} apart, so the default bandwidths, 1 to 64, give this "
            'loss almost no signal; pass sigmas="ladder" or kernel=Energy(), or scale the data',
        )
