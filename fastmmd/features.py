"""Image features for scoring. The networks need the `eval` extra, and load only when asked for."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm import tqdm

from ._machine import cache_folder

__all__ = ["Extractor", "ModelUnavailable"]

DINOV2 = "facebook/dinov2-small"
BATCH = 16


class ModelUnavailable(OSError):
    """A feature network's weights could not be downloaded or read."""


class Extractor:
    """Maps uint8 N×H×W×C images to float32 rows.

    `name` is "pixels" (scaled to [−1, 1]), "dinov2", "inception" (torch-fidelity's 2,048 features, then its
    1,008 logits if `logits`) or the folder of a DINOv2 model; `model` names another DINOv2 model or folder.
    Network features are cached by the images' content under `FASTMMD_CACHE` (default `~/.cache/fastmmd`).
    """

    def __init__(
        self, name: str, *, model: str | None = None, device: str | None = None, logits: bool = False
    ) -> None:
        if name not in ("pixels", "dinov2", "inception"):
            if name != DINOV2 and not Path(name).is_dir():
                raise ValueError(
                    f"features must be pixels, dinov2, inception or a DINOv2 folder, got {name!r}"
                )
            name, model = "dinov2", name
        self.name = name
        self._source = (model or DINOV2) if name == "dinov2" else name + "+logits" * logits
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def __call__(self, images: Tensor) -> Tensor:
        if self.name == "pixels":
            return images.flatten(1) / 127.5 - 1
        side = min(images.shape[1:3])  # The networks take squares, and files are cropped to theirs too.
        top, left = ((length - side) // 2 for length in images.shape[1:3])
        images = images[:, top : top + side, left : left + side]
        cached = self._cache_file(images)
        with contextlib.suppress(OSError, ValueError, EOFError):
            return torch.from_numpy(np.load(cached))
        network, rows = self._network, []
        with torch.no_grad():
            for batch in tqdm(images.split(BATCH), desc=self.name, leave=False, delay=1, unit_scale=BATCH):
                rows.append(
                    network(batch.to(self._device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)).float().cpu()
                )
        features = torch.cat(rows)
        with contextlib.suppress(OSError):  # A cache that cannot be written costs time only.
            cached.parent.mkdir(parents=True, exist_ok=True)
            np.save(partial := cached.with_suffix(f".{os.getpid()}.npy"), features.numpy())
            partial.replace(cached)
        return features

    def _cache_file(self, images: Tensor) -> Path:
        digest = hashlib.sha256(f"{self._source} {tuple(images.shape)}".encode())
        for file in sorted(Path(self._source).glob("*")):
            digest.update(f"{file.resolve()} {file.stat().st_mtime_ns}".encode())
        for batch in images.split(1024):
            digest.update(batch.contiguous().cpu().numpy().data)
        return cache_folder() / f"{digest.hexdigest()}.npy"

    @cached_property
    def _network(self) -> Callable[[Tensor], Tensor]:
        try:
            return self._dinov2() if self.name == "dinov2" else self._inception()
        except OSError as error:
            cause = str(error).partition("\n")[0]
            raise ModelUnavailable(f"cannot load the weights of {self._source}: {cause}") from error

    def _dinov2(self) -> Callable[[Tensor], Tensor]:
        from transformers import Dinov2Model
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        model = Dinov2Model.from_pretrained(self._source, use_safetensors=True).to(self._device).eval()
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=self._device)[
            ..., None, None
        ]

        def features(images: Tensor) -> Tensor:
            scaled = interpolate(images / 255, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
            return model(pixel_values=(scaled - mean) / deviation).pooler_output

        return features

    def _inception(self) -> Callable[[Tensor], Tensor]:
        from torch_fidelity import utils

        layers = ["2048", "logits_unbiased"] if self._source.endswith("+logits") else ["2048"]
        model = utils.create_feature_extractor("inception-v3-compat", layers, cuda=False, verbose=False).to(
            self._device
        )
        return lambda images: torch.cat(model(images), 1)
