"""Fast, accurate MMD, conditional MMD and kernel entropy for PyTorch."""

from . import distributed, kernels, reference
from ._drift.conditional_test import cmmd_test
from ._drift.independence_test import hsic_test
from ._drift.results import MMDTestResult
from ._drift.two_sample import mmd_test
from ._losses.bandwidths import PAPER_SIGMAS, median_sigma, sigma_ladder
from ._losses.cmmd import cmmd, cmmd_weights
from ._losses.dependence import cka, hsic
from ._losses.gram import gram, kernel_matmul, rbf_gram
from ._losses.kernel_score import kernel_score
from ._losses.mmd import mmd2
from ._losses.modules import CMMDLoss, MMDLoss
from ._scoring.diversity import mode_count, rke, rrke, vendi
from ._scoring.estimates import Estimate, kid, mmd_estimate, witness
from ._scoring.fidelity import frechet_distance, nearest, precision_recall
from ._scoring.inception import inception_score
from ._scoring.scorecard import Scorecard, Scorer, scorecard
from ._version import __version__ as __version__

__all__ = [
    "PAPER_SIGMAS",
    "CMMDLoss",
    "Estimate",
    "MMDLoss",
    "MMDTestResult",
    "Scorecard",
    "Scorer",
    "cka",
    "cmmd",
    "cmmd_test",
    "cmmd_weights",
    "distributed",
    "frechet_distance",
    "gram",
    "hsic",
    "hsic_test",
    "inception_score",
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
    "scorecard",
    "sigma_ladder",
    "vendi",
    "witness",
]
