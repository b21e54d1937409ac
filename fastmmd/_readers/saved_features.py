"""Files of features, which say what made them; and pytorch-fid's files of statistics."""

import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._files import replacing
from .arrays import archive_names, load_array

FORMAT_VERSION = 1
HEADER = "fastmmd_features"  # the array that holds the format and the origin, as JSON


class Origin(NamedTuple):
    """What made some features."""

    features: str  # with `model`, as `Extractor` takes them
    model: str | None
    network: str  # its name; for a folder, with a digest of its files
    preprocessing: str
    cropped: bool  # by that preprocessing
    size: int | None  # of the central squares that were cut out before it

    def matches(self, other: "Origin") -> bool:
        """A model's folder may have moved."""
        return self[2:] == other[2:]

    def __str__(self) -> str:
        words = [self.network, *([f"preprocessing: {self.preprocessing}"] if self.preprocessing else [])]
        words += ["which crops each picture to its middle"] * self.cropped
        words += [f"of each picture's central square at {self.size} pixels"] * bool(self.size)
        return ", ".join(words)


class Features(NamedTuple):
    """What `Extractor.extract` returns."""

    rows: Tensor
    logits: Tensor | None  # of an Inception network
    origin: Origin
    places: list[int]  # of each row's file or picture among those given, as a file may have several pages


def save_features(path: Path, features: Features, writer: str = "") -> None:
    header = json.dumps({"format_version": FORMAT_VERSION, **features.origin._asdict()})
    arrays = {
        HEADER: np.array(header),
        "features": features.rows.numpy(),
        "places": np.array(features.places),
    }
    if features.logits is not None:
        arrays["logits"] = features.logits.numpy()
    with replacing(path, writer) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def load_features(path: Path) -> Features | None:
    """None for a file that holds something else."""
    if HEADER not in (names := archive_names(path)):
        return None
    try:
        with np.load(path) as archive:
            header = json.loads(archive[HEADER].item())
        if (version := header["format_version"]) <= FORMAT_VERSION:
            origin = Origin(**{name: header[name] for name in Origin._fields})
    except (ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is a damaged file of features ({type(error).__name__})") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, which is newer than this fastmmd; upgrade it")
    logits = load_array(path, "logits") if "logits" in names else None
    return Features(load_array(path, "features"), logits, origin, load_array(path, "places").tolist())


def holds_statistics(path: Path) -> bool:
    return {"mu", "sigma"} <= set(archive_names(path))


def load_statistics(path: Path) -> tuple[Tensor, Tensor]:
    """The float64 mean and covariance."""
    mean, covariance = (load_array(path, key).to(torch.float64) for key in ("mu", "sigma"))
    if covariance.shape != 2 * mean.shape or mean.ndim != 1 or not (mean + covariance).isfinite().all():
        raise ValueError(
            f"{path} has mu of shape {tuple(mean.shape)} and sigma of shape {tuple(covariance.shape)}; they "
            "must be a finite mean and its covariance"
        )
    return mean, covariance
