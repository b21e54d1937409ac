"""Fast, accurate MMD, conditional MMD and kernel entropy for PyTorch."""

from . import distributed, reference
from ._bandwidths import PAPER_SIGMAS, median_sigma, sigma_ladder
from ._cmmd import cmmd, cmmd_weights
from ._diversity import mode_count, rke, rrke, vendi
from ._gram import rbf_gram
from ._mmd import mmd2
from ._modules import CMMDLoss, MMDLoss
from ._two_sample import MMDTestResult, mmd_test

__version__ = "0.1.0"

__all__ = [
    "PAPER_SIGMAS",
    "CMMDLoss",
    "MMDLoss",
    "MMDTestResult",
    "cmmd",
    "cmmd_weights",
    "distributed",
    "median_sigma",
    "mmd2",
    "mmd_test",
    "mode_count",
    "rbf_gram",
    "reference",
    "rke",
    "rrke",
    "sigma_ladder",
    "vendi",
]
