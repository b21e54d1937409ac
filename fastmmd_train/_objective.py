"""The loss of one mini-batch."""

from pathlib import Path

import torch
from torch import Tensor, nn

import fastmmd

from ._config import Config

ENCODED_SIDE = 64  # at least: smaller images would lose their detail in the ResNet's stem
ENCODED_IMAGES = 16  # of each batch: the encoder is most of a step's cost
LOCAL_FEATURES = 512


class FrozenEncoder(nn.Module):
    """The first three stages of an ImageNet ResNet."""

    def __init__(self, name: str) -> None:
        super().__init__()
        import timm

        source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
        try:
            resnet = timm.create_model(source, pretrained=True).eval()
        except (OSError, RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(f"cannot load --encoder {name} ({cause}); give a folder that holds it") from error
        if not isinstance(resnet, timm.models.ResNet):
            raise ValueError(f"--encoder {name} is a {type(resnet).__name__}, but must be a ResNet")
        for block in list(resnet.modules()):  # Frozen normalisation folds into the convolution before it.
            for conv, norm in (("conv1", "bn1"), ("conv2", "bn2")):
                if (
                    type(getattr(block, conv, None)) is nn.Conv2d
                    and type(getattr(block, norm)) is nn.BatchNorm2d
                ):
                    setattr(
                        block, conv, nn.utils.fuse_conv_bn_eval(getattr(block, conv), getattr(block, norm))
                    )
                    setattr(block, norm, nn.Identity())
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3])
        mean, deviation = (torch.tensor(resnet.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        self.scale, self.shift = nn.Parameter(0.5 / deviation), nn.Parameter((0.5 - mean) / deviation)
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> list[Tensor]:
        """N×H×W×C feature maps."""
        images = images[:ENCODED_IMAGES] * self.scale + self.shift
        if (zoom := ENCODED_SIDE // max(images.shape[2:])) > 1:
            images = nn.functional.interpolate(images, scale_factor=zoom, mode="bilinear")
        maps, outputs = self.stem(images.contiguous(memory_format=torch.channels_last)), []
        for stage in self.stages:
            maps = stage(maps)
            outputs.append(maps.permute(0, 2, 3, 1))
        return outputs


class Objective:
    """CMMD (or MMD) on pixels and, in the features recipe, two more terms at each stage of a frozen encoder.

    CMMD on whole feature maps ties a sample to its code; MMD on single positions, pooled over the batch,
    asks for real texture without saying where.
    """

    def __init__(self, config: Config, first_batch: Tensor) -> None:
        self.config, self.encoder = config, None
        if config.feature_weight or config.texture_weight:
            self.encoder = FrozenEncoder(config.encoder).to(first_batch.device)
            self.widths = [
                (fastmmd.median_sigma(maps).item(), fastmmd.median_sigma(maps.flatten(0, 2)).item())
                for maps in self.encoder(first_batch)
            ]

    def __call__(self, x: Tensor, x_gen: Tensor, weights: Tensor | None, picks: Tensor) -> Tensor:
        """`picks` holds LOCAL_FEATURES uniform numbers, which choose positions in the feature maps."""
        config = self.config
        loss = self._match(x.permute(0, 2, 3, 1), x_gen.permute(0, 2, 3, 1), weights, config.sigmas)
        if self.encoder is None:
            return loss
        scale = 1 if weights is None else len(x)  # CMMD sums over the batch, where MMD averages.
        for real, generated, (whole, local) in zip(
            self.encoder(x), self.encoder(x_gen), self.widths, strict=True
        ):
            count = len(real)
            corner = None if weights is None else weights[:count, :count] * (len(x) / count)
            loss = loss + config.feature_weight * self._match(real, generated, corner, (whole / 2, whole))
            real, generated = real.flatten(0, 2), generated.flatten(0, 2)
            if len(real) > LOCAL_FEATURES:
                stride = len(real) // LOCAL_FEATURES
                chosen = torch.arange(LOCAL_FEATURES, device=x.device) * stride + (picks * stride).long()
                real, generated = real[chosen], generated.index_select(0, chosen)
            texture = self._match(real, generated, None, (local / 4, local / 2, local))
            loss = loss + config.texture_weight * scale * texture
        return loss

    def _match(self, x: Tensor, x_gen: Tensor, weights: Tensor | None, sigmas: tuple[float, ...]) -> Tensor:
        if weights is None:
            return fastmmd.mmd2(x, x_gen, sigmas=sigmas, backend=self.config.backend)
        return fastmmd.cmmd(x, None, x_gen, sigmas=sigmas, weights=weights, backend=self.config.backend)


def diagnose(config: Config, x: Tensor, weights: Tensor | None) -> list[str]:
    """What to know before waiting for a run: how diagonal W is, and whether the kernel is saturated."""
    notes = []
    if weights is not None:
        share = max(
            0.0,
            1
            - (
                weights.diagonal(dim1=1, dim2=2).double().sum() / weights.abs().sum(dtype=torch.float64)
            ).item(),
        )
        verdict = ", so CMMD is in effect a loss on each image and its own sample" if share < 1e-3 else ""
        notes.append(f"W has {share:.2g} of its mass off the diagonal{verdict}")
    # An untrained generator's images are about grey. A bandwidth pulls in proportion to k·log k.
    distances = x.flatten(1).double().square().sum(1).median()
    exponents = distances / (2 * distances.new_tensor(config.sigmas).square())
    if distances > 0 and (exponents * torch.exp(-exponents)).max() < 1e-4:
        notes.append(
            "warning: the kernel is saturated, so gradients vanish: images lie about "
            f"{distances.sqrt():.3g} from the first samples; include a width near that in --sigmas"
        )
    return notes
