"""Fast, accurate MMD, conditional MMD and kernel entropy for PyTorch."""

from . import distributed, kernels, reference
from ._statistics.bandwidths import PAPER_SIGMAS, median_sigma, sigma_ladder
from ._statistics.cmmd import cmmd, cmmd_weights
from ._statistics.conditional_test import cmmd_test
from ._statistics.dependence import cka, hsic
from ._statistics.diversity import mode_count, rke, rrke, vendi
from ._statistics.estimates import Estimate, kid, mmd_estimate, witness
from ._statistics.fidelity import frechet_distance, nearest, precision_recall
from ._statistics.gram import gram, kernel_matmul, rbf_gram
from ._statistics.independence_test import hsic_test
from ._statistics.kernel_score import kernel_score
from ._statistics.mmd import mmd2
from ._statistics.modules import CMMDLoss, MMDLoss
from ._statistics.results import MMDTestResult
from ._statistics.two_sample import mmd_test

__version__ = "0.2.0"

__all__ = [
    "PAPER_SIGMAS",
    "CMMDLoss",
    "Estimate",
    "MMDLoss",
    "MMDTestResult",
    "cka",
    "cmmd",
    "cmmd_test",
    "cmmd_weights",
    "distributed",
    "frechet_distance",
    "gram",
    "hsic",
    "hsic_test",
    "kernel_matmul",
    "kernel_score",
    "kernels",
    "kid",
    "median_sigma",
    "mmd2",
    "mmd_estimate",
    "mmd_test",
    "mode_count",
    "nearest",
    "precision_recall",
    "rbf_gram",
    "reference",
    "rke",
    "rrke",
    "sigma_ladder",
    "vendi",
    "witness",
]
