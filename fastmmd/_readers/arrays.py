"""Arrays in files. Nothing is unpickled but tensors and plain containers."""

import contextlib
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import as_tensor

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
LABEL_NAMES = ("labels", "y_train", "y", "label", "targets", "y_test")
MOST_PACKED_BYTES, MOST_PACKING = 1 << 30, 200  # A larger array may be packed by at most this factor.


class _NoChoice(ValueError):
    """The archive is sound, but it is not clear which array is meant."""


def _content(path: Path) -> Any:
    """An array, or a mapping of arrays."""
    suffix = path.suffix.lower()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = max((member.file_size for member in archive.infolist()), default=0)
        if size > max(MOST_PACKED_BYTES, MOST_PACKING * path.stat().st_size):
            raise ValueError(f"it unpacks to {size:,} bytes, past the limit of {MOST_PACKING} times its size")
    if suffix in (".npy", ".npz"):
        return np.load(path, mmap_mode="c", allow_pickle=False)
    if suffix == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(str(error)) from error
    content = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(content, list | tuple):
        content = {str(index): item for index, item in enumerate(content)}
    if isinstance(content, dict):
        return {str(name): item for name, item in content.items() if isinstance(item, Tensor)}
    return content


def archive_names(path: Path) -> list[str]:
    """None for a single array, or for a file that `load_array` will refuse."""
    with contextlib.suppress(Exception):
        if path.suffix.lower() in SUFFIXES and isinstance(
            content := _content(path), dict | np.lib.npyio.NpzFile
        ):
            return list(content)
    return []


def load_array(path: str | Path, key: str | None = None, *, prefer: str | None = None) -> Tensor:
    """The array in a `.npy`, `.npz`, `.pt` or `.safetensors` file. No code in the file is ever run.

    Args:
        path: The file.
        key: Which array of an archive. It is needed unless there is one array, or the others are labels.
        prefer: A name to take if the archive has it, and no `key` is given.

    Returns:
        A tensor on the CPU, in the file's shape.

    Raises:
        FileNotFoundError, ValueError: For a missing or damaged file, or one that needs a `key`.

    Example:
        >>> np.save("rows.npy", np.zeros((5, 3)))
        >>> fastmmd.data.load_array("rows.npy").shape
        torch.Size([5, 3])
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist" if not path.exists() else f"{path} is not a file")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} is not a .npy, .npz, .pt or .safetensors file")
    try:
        content = _content(path)
        if isinstance(content, dict | np.lib.npyio.NpzFile):
            content = content[_choose(path, list(content), key, prefer)]
    except _NoChoice:
        raise
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged, or holds Python objects other than tensors, which are unsafe to load"
        ) from error
    except (ValueError, LookupError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).split(". ")[0].partition("\n")[0]
        raise ValueError(
            f"cannot read {path} as an array of numbers: {cause or 'the file is cut short'}"
        ) from error
    return as_tensor(str(path), content).detach()


def _choose(path: Path, names: list[str], key: str | None, prefer: str | None) -> str:
    labelled = any(name.lower() in ("images", "features", "x_train") for name in names)
    samples = [name for name in names if not (labelled and name in LABEL_NAMES)]
    if key is None and (prefer in names or len(samples) == 1):
        return prefer if prefer in names else samples[0]
    if key in names:
        return key
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "") or "none"
    missing = "" if key is None else f"has no array {key!r}: it "
    raise _NoChoice(f"{path} {missing}holds {len(names)} arrays ({listed}); choose one with --key")
