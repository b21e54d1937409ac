"""Features of images and sentences. The networks need the `eval` extra, and load on first use."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize
from tqdm import tqdm

from ._files import replacing
from ._machine import cache_folder

__all__ = ["Extractor", "ModelUnavailable"]

DINOV2 = "facebook/dinov2-small"
SENTENCE_MODEL, MOST_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 256
BATCH = 16


class ModelUnavailable(OSError):
    """A feature network's weights could not be downloaded or read."""


@contextlib.contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except ModelUnavailable:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ModelUnavailable(f"cannot load the weights of {source}: {cause}") from error


def _pretrained(source: str, device: torch.device) -> tuple[Any, list[str]]:
    """A model from safetensors alone, and the weights that its checkpoint lacks."""
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list a classifier's unused head.
    try:
        model, report = AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    if random := [key for key in report["missing_keys"] if "pooler" not in key]:
        raise ModelUnavailable(f"cannot load the weights of {source}: it lacks {sorted(random)[0]}")
    return model.to(device, torch.float32).eval(), list(report["missing_keys"])


class _SentenceEncoder:
    """Maps sentences to unit vectors: the mean of a model's last states."""

    def __init__(self, model: str | None, device: str) -> None:
        self.source = model or SENTENCE_MODEL
        self.device = torch.device(device)

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer

        with _loading(self.source):
            return AutoTokenizer.from_pretrained(self.source, trust_remote_code=False), _pretrained(
                self.source, self.device
            )[0]

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> np.ndarray:
        tokenizer, model = self._parts
        order = np.argsort([len(text) for text in texts], kind="stable")  # Like lengths need little padding.
        rows = []
        for first in tqdm(range(0, len(texts), 64), desc="text", leave=False, delay=1, unit_scale=64):
            batch = [texts[index] for index in order[first : first + 64]]
            tokens = tokenizer(
                batch, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
            ).to(self.device)
            rows.append(
                normalize(
                    (model(**tokens).last_hidden_state * tokens.attention_mask[:, :, None]).sum(1), dim=1
                ).cpu()
            )
        return torch.cat(rows).numpy()[order.argsort()]


class Extractor:
    """Maps uint8 N×H×W×C images to float32 rows.

    Network features are cached by the images' content under `FASTMMD_CACHE` (default `~/.cache/fastmmd`).

    Args:
        name: "pixels" (scaled to [−1, 1]), "dinov2", "inception" (torch-fidelity's) or a model's folder.
        model: In place of DINOv2, the name or folder of any image encoder that transformers can load. A model
            of images and text, such as CLIP, gives its image embedding at unit length.
        device: Where the network runs; by default a GPU if there is one.
        logits: Append Inception's 1,008 logits.

    Raises:
        ModelUnavailable: On the first call, if the weights cannot be had.

    Example:
        >>> fastmmd.features.Extractor("pixels")(torch.zeros(2, 4, 4, 3, dtype=torch.uint8)).shape
        torch.Size([2, 48])
    """

    def __init__(
        self, name: str, *, model: str | None = None, device: str | None = None, logits: bool = False
    ) -> None:
        if name not in ("pixels", "dinov2", "inception"):
            if name != DINOV2 and not Path(name).is_dir():
                raise ValueError(
                    f"features must be pixels, dinov2, inception or a model's folder, got {name!r}"
                )
            name, model = "dinov2", name
        self.name = name
        self._source = (model or DINOV2) if name == "dinov2" else name + ("+logits" if logits else "")
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def __call__(self, images: Tensor) -> Tensor:
        if self.name == "pixels":
            return (images.flatten(1) / 127.5).sub_(1)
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
            with replacing(cached, f".{os.getpid()}") as file:
                np.save(file, features.numpy())
        return features

    def _cache_file(self, images: Tensor) -> Path:
        digest = hashlib.sha256(f"{self._source} {tuple(images.shape)}".encode())
        for file in sorted(Path(self._source).glob("*")):
            digest.update(f"{file.resolve()} {file.stat().st_mtime_ns}".encode())
        for batch in images.split(1024):
            digest.update(batch.contiguous().cpu().numpy().data)
        return cache_folder() / f"{digest.hexdigest()}.npy"

    @cached_property
    def _side(self) -> int | None:
        """Of the squares that the network takes."""
        if self.name != "dinov2" or self._processor is None:
            return {"dinov2": 224, "inception": 299}.get(self.name)
        return max(int(length) for length in dict(self._processor.size).values() if length)

    @cached_property
    def _processor(self) -> Any:
        """None for DINOv2, whose images are scaled here."""
        if self._source == DINOV2:
            return None
        from transformers import AutoConfig, AutoImageProcessor

        with _loading(self._source):
            is_dinov2 = AutoConfig.from_pretrained(self._source).model_type == "dinov2"
            return None if is_dinov2 else AutoImageProcessor.from_pretrained(self._source)

    @cached_property
    def _network(self) -> Callable[[Tensor], Tensor]:
        with _loading(self._source):
            return self._encoder() if self.name == "dinov2" else self._inception()

    def _encoder(self) -> Callable[[Tensor], Tensor]:
        model, missing = _pretrained(self._source, self._device)
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=self._device)[
            ..., None, None
        ]

        def features(images: Tensor) -> Tensor:
            if self._processor is None:
                pixels = (
                    interpolate(images / 255, (224, 224), mode="bicubic", antialias=True).clamp(0, 1) - mean
                ) / deviation
            else:
                pixels = self._processor(
                    list(images.cpu()), return_tensors="pt", input_data_format="channels_first"
                ).pixel_values
            pixels = pixels.to(self._device)
            if hasattr(model, "get_image_features"):
                output = model.get_image_features(pixel_values=pixels)
                return normalize(getattr(output, "pooler_output", output), dim=1)
            output = model(pixel_values=pixels)
            # A classifier's checkpoint may lack the pooler, which would then be random.
            if getattr(output, "pooler_output", None) is not None and not any(
                "pooler" in key for key in missing
            ):
                return output.pooler_output.flatten(1)
            states = output.last_hidden_state
            return states[:, 0] if states.ndim == 3 else states.flatten(2).mean(2)

        return features

    def _inception(self) -> Callable[[Tensor], Tensor]:
        from torch_fidelity import utils

        layers = ["2048", "logits_unbiased"] if self._source.endswith("+logits") else ["2048"]
        model = utils.create_feature_extractor("inception-v3-compat", layers, cuda=False, verbose=False).to(
            self._device
        )
        return lambda images: torch.cat(model(images), 1)
