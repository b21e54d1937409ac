"""Features of images, for scoring. The networks need the `eval` extra, and load on first use."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ._machine import cache_folder
from ._networks import DINOV2, ImageNetwork, ModelUnavailable, image_network
from ._readers.images import each_page, fitted, load_pages, square_of
from ._readers.saved_features import Features, Origin, load_features, save_features

__all__ = ["Extractor", "ModelUnavailable"]

NAMES = ("pixels", *DINOV2, "inception")
BATCH, BATCH_BYTES = 16, 16 << 20
PREPROCESSING_VERSION = 2  # A cache holds the features of one version alone.


class Extractor:
    """Maps uint8 N×H×W×C images to float32 rows. `extract` also takes files, of any sizes.

    A network's features are cached by the images' content under `FASTMMD_CACHE` (default `~/.cache/fastmmd`).

    Args:
        name: "pixels" (scaled to [−1, 1]); "dinov2" or "dinov2-large", on whole pictures as in dgm-eval;
            "inception", torch-fidelity's; or the folder or hub name of a model, with its own preprocessing.
        model: Other weights: any image encoder of transformers or timm, and for "inception" one of timm's. A
            model of images and text, such as CLIP, gives its image embedding at unit length.
        device: Where the network runs; by default a GPU if there is one.
        logits: Append Inception's logits.

    Raises:
        ModelUnavailable: On the first call, if the weights cannot be had.

    Example:
        >>> fastmmd.features.Extractor("pixels")(torch.zeros(2, 4, 4, 3, dtype=torch.uint8)).shape
        torch.Size([2, 48])
    """

    def __init__(
        self, name: str, *, model: str | None = None, device: str | None = None, logits: bool = False
    ) -> None:
        if name not in NAMES and "/" not in name and not Path(name).is_dir():
            raise ValueError(
                f"features must be {', '.join(NAMES)}, or a model's folder or name; got {name!r}"
            )
        self.name = name if name in NAMES else "dinov2"
        self._asked, self._logits = (name, model), logits
        self._source = model or DINOV2.get(name) if name in NAMES else name
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def __call__(self, images: Tensor) -> Tensor:
        rows, logits, *_ = self.extract(images)
        return torch.cat([rows, logits], 1) if self._logits and logits is not None else rows

    def extract(
        self, images: Tensor | Sequence[Path], *, size: int | None = None, value_range: str | None = None
    ) -> Features:
        """The `rows` and any `logits` of uint8 images or of files, which a network reads a few at a time.

        `size` and `value_range` are those of `fastmmd.data.load_images`.
        """
        if self.name == "pixels":
            if isinstance(images, Tensor):
                images, places = fitted(images, size) if size else images, list(range(len(images)))
            else:
                images, places = load_pages(images, size, value_range=value_range)
            origin = Origin("pixels", None, "pixels", "", False, size)
            return Features((images.flatten(1) / 127.5).sub_(1), None, origin, places)
        cached = self._cache_file(images, f"{size} {value_range}")
        with contextlib.suppress(OSError, ValueError):
            if (features := load_features(cached)) is not None:
                return features._replace(origin=features.origin._replace(**self._as_asked()))
        features = self._run(images, size, value_range)
        with contextlib.suppress(OSError):  # A cache that cannot be written costs time only.
            cached.parent.mkdir(parents=True, exist_ok=True)
            save_features(cached, features, writer=f".{os.getpid()}")
        return features

    def _as_asked(self) -> dict[str, Any]:
        return dict(zip(("features", "model"), self._asked, strict=True))

    @torch.no_grad()
    def _run(self, images: Tensor | Sequence[Path], size: int | None, value_range: str | None) -> Features:
        network, places = self._network, []

        def prepared() -> Iterator[Tensor]:
            with tqdm(total=len(images), desc="features", unit="image", leave=False, delay=1) as bar:
                for place, picture in _pictures(images, value_range):
                    bar.update(place + 1 - bar.n)
                    places.append(place)
                    yield network.prepare(square_of(picture, size))

        # Written in place: small results between the network's large maps would fragment the heap.
        outputs: list[Tensor] = []
        done = 0
        for batch in _batches(prepared()):
            results = [result for result in network.run(batch.to(self._device)) if result is not None]
            outputs = outputs or [torch.empty(len(images), result.shape[1]) for result in results]
            if done + len(batch) > len(outputs[0]):  # Files have had several pages.
                outputs = [
                    torch.cat([each, each.new_empty(done // 2 + BATCH, each.shape[1])]) for each in outputs
                ]
            for output, result in zip(outputs, results, strict=True):
                output[done : done + len(batch)] = result
            done += len(batch)
        made = {"network": self._network_name, "preprocessing": network.preprocessing, "size": size}
        origin = Origin(**self._as_asked(), **made, cropped=network.crops())  # type: ignore[arg-type]
        return Features(outputs[0][:done], outputs[1][:done] if outputs[1:] else None, origin, places)

    def _cache_file(self, images: Tensor | Sequence[Path], options: str) -> Path:
        way = self._asked[0] if self._asked[0] in NAMES else ""
        digest = hashlib.sha256(f"{PREPROCESSING_VERSION} {way} {self._network_name} {options}".encode())
        if isinstance(images, Tensor):
            digest.update(str(tuple(images.shape)).encode())
            for batch in images.split(1024):
                digest.update(batch.contiguous().cpu().numpy().data)
        else:
            digest.update(_digest_of(images).encode())
        return cache_folder() / f"{digest.hexdigest()}.npz"

    @cached_property
    def _network_name(self) -> str:
        if self._source is None:
            return "the Inception network of FID"
        if not (folder := Path(self._source)).is_dir():
            return self._source
        files = [
            file for file in sorted(folder.iterdir()) if file.suffix in (".json", ".safetensors", ".bin")
        ]
        return f"{folder.resolve().name} (digest {_digest_of(files)[:12]})"

    @cached_property
    def _network(self) -> ImageNetwork:
        return image_network(self._asked[0] if self._asked[0] in NAMES else "", self._source, self._device)


def _digest_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        digest.update(f"{path.stat().st_size} ".encode())
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def _pictures(images: Tensor | Sequence[Path], value_range: str | None) -> Iterator[tuple[int, Any]]:
    """Each RGB picture, with its place in `images`."""
    from PIL import Image

    if not isinstance(images, Tensor):
        return each_page(images, value_range)
    return enumerate(Image.fromarray(image.cpu().expand(-1, -1, 3).numpy()) for image in images)


def _batches(inputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """Runs of one shape."""
    batch: list[Tensor] = []
    for each in inputs:
        if batch and (each.shape != batch[0].shape or len(batch) >= min(BATCH, BATCH_BYTES / each.nbytes)):
            yield torch.stack(batch)
            batch = []
        batch.append(each)
    yield torch.stack(batch)
