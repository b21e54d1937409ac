"""A recipe is one file: it builds a network, and hands the loop its loss."""

from typing import Protocol

import torch
from torch import Tensor

from .._config import Config
from .._models import ImageNetwork
from .._ranks import Ranks
from .._state import Partition
from .features import FeaturesLoss
from .paper import PaperLoss
from .sharp import SharpLoss


class Loss(Protocol):
    """Only `stage` may read values or draw numbers. The rest must be fit for a CUDA graph to replay."""

    def __init__(self, config: Config, images: Tensor, partition: Partition, ranks: Ranks) -> None: ...

    @staticmethod
    def network(config: Config, partition: Partition, shape: tuple[int, ...]) -> ImageNetwork: ...

    def stage(self, step: int, draws: torch.Generator) -> None:
        """Write what changes between steps into tensors that stay in place."""

    def inputs(self) -> Tensor:
        """The network's input: codes, then noise."""

    def __call__(self, generated: Tensor) -> Tensor: ...

    def learning_rate_share(self, progress: float) -> float:
        """`progress` goes from 0 to 1 over the run."""

    def notes(self) -> list[str]:
        """What to know before waiting for the run."""


def recipe_for(config: Config) -> type[Loss]:
    if config.recipe == "sharp":
        return SharpLoss
    return FeaturesLoss if config.feature_weight or config.texture_weight else PaperLoss
