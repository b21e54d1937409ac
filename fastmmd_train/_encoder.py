"""The frozen network in whose feature maps some recipes compare images."""

from pathlib import Path

import torch
from torch import Tensor, nn

ENCODED_SIDE = 64  # at least: smaller images would lose their detail in the ResNet's stem


class FrozenEncoder(nn.Module):
    """The first `depth` stages of an ImageNet ResNet."""

    def __init__(self, name: str, depth: int = 3) -> None:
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
            for index in (1, 2):
                conv, norm = getattr(block, f"conv{index}", None), getattr(block, f"bn{index}", None)
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(block, f"conv{index}", nn.utils.fuse_conv_bn_eval(conv, norm))
                    setattr(block, f"bn{index}", nn.Identity())
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3][:depth])
        mean, deviation = (torch.tensor(resnet.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        self.scale, self.shift = nn.Parameter(0.5 / deviation), nn.Parameter((0.5 - mean) / deviation)
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> list[Tensor]:
        """N×H×W×C feature maps."""
        images = images * self.scale + self.shift
        if (zoom := ENCODED_SIDE // max(images.shape[2:])) > 1:
            images = nn.functional.interpolate(images, scale_factor=zoom, mode="bilinear")
        maps = self.stem(images.contiguous(memory_format=torch.channels_last))
        outputs = []
        for stage in self.stages:
            maps = stage(maps)
            outputs.append(maps.permute(0, 2, 3, 1))
        return outputs
