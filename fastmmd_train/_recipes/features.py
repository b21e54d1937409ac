"""The paper's loss, and two more terms at each stage of a frozen encoder.

CMMD on whole feature maps ties a sample to its code; MMD on single positions, pooled over the batch, asks for
real texture without saying where.
"""

import torch
from torch import Tensor

import fastmmd
from fastmmd.kernels import Gaussian

from .._config import Config
from .._encoder import FrozenEncoder
from .._ranks import Ranks
from .._state import Partition
from .paper import PaperLoss

ENCODED_IMAGES = 16  # of each batch: the encoder is most of a step's cost
LOCAL_FEATURES = 512


class FeaturesLoss(PaperLoss):
    def __init__(self, config: Config, images: Tensor, partition: Partition, ranks: Ranks) -> None:
        super().__init__(config, images, partition, ranks)
        self.encoder = FrozenEncoder(config.encoder).to(ranks.device)
        self.picks = self.codes.new_empty(LOCAL_FEATURES)
        self.bandwidths = [
            (fastmmd.median_sigma(maps).item(), fastmmd.median_sigma(maps.flatten(0, 2)).item())
            for maps in self.encoder(self.first_batch[:ENCODED_IMAGES])
        ]

    def stage(self, step: int, draws: torch.Generator) -> None:
        super().stage(step, draws)
        self.picks.uniform_(generator=draws)

    def compare(self, x: Tensor, x_gen: Tensor, weights: Tensor | None) -> Tensor:
        config = self.config
        loss = super().compare(x, x_gen, weights)
        scale = 1 if weights is None else len(x)  # CMMD sums over the batch, where MMD averages.
        encoded = self.encoder(x[:ENCODED_IMAGES]), self.encoder(x_gen[:ENCODED_IMAGES])
        for real, generated, (whole, local) in zip(*encoded, self.bandwidths, strict=True):
            count = len(real)
            corner = None if weights is None else weights[:count, :count] * (len(x) / count)
            shape = self.match(real, generated, corner, Gaussian((whole / 2, whole)))
            loss = loss + config.feature_weight * shape
            real, generated = real.flatten(0, 2), generated.flatten(0, 2)
            if len(real) > LOCAL_FEATURES:
                stride = len(real) // LOCAL_FEATURES
                chosen = torch.arange(LOCAL_FEATURES, device=x.device) * stride + (self.picks * stride).long()
                real, generated = real[chosen], generated.index_select(0, chosen)
            texture = self.match(real, generated, None, Gaussian((local / 4, local / 2, local)))
            loss = loss + config.texture_weight * scale * texture
        return loss
