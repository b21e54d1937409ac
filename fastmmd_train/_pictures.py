"""Grids, curves and image files."""

import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from fastmmd._cli.toolkit import replacing

CELL = 64  # Smaller images are enlarged by whole pixels.
GRID_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
GUTTER, MOST_IN_GRID = 160, 10_000


def _grid(images: Tensor, columns: int | None = None) -> np.ndarray:
    """The gutters are grey and a whole pixel of the data wide, so that no stroke seems to run across them."""
    zoom, columns = max(1, CELL // max(images.shape[1:3])), columns or math.ceil(math.sqrt(len(images)))
    enlarged = images.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2).permute(0, 3, 1, 2)
    return make_grid(enlarged, columns, padding=max(2, zoom), pad_value=GUTTER).permute(1, 2, 0).numpy()


def _save_figure(path: Path, figure: Figure) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png")


def save_side_by_side(path: Path, titled: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(6 * len(titled), 6.3), layout="constrained")
    for index, (title, images) in enumerate(titled.items(), 1):
        figure.add_subplot(1, len(titled), index, title=title, xticks=[], yticks=[]).imshow(_grid(images))
    _save_figure(path, figure)


def save_labelled_rows(path: Path, rows: list[tuple[str, Tensor]], most: int, columns_are: str) -> None:
    count, (_, height, width, _) = min(most, *(len(images) for _, images in rows)), rows[0][1].shape
    figure = Figure(figsize=(2.5 + 0.7 * count, 0.8 + 0.7 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel=columns_are, xticks=range(1, count + 1))
    grid = _grid(torch.cat([images[:count] for _, images in rows]), count)
    axes.imshow(grid, extent=(0.5, count + 0.5, len(rows) - 0.5, -0.5), aspect=height / width)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    _save_figure(path, figure)


def check_destination(path: Path, count: int) -> str:
    """Whether `path` names a "grid", an "archive" or a "folder" that can take this many images."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in GRID_FORMATS:
        if count > MOST_IN_GRID:
            raise ValueError(f"a grid holds up to {MOST_IN_GRID:,} images, got {count:,}; write a .npz")
        return "grid"
    if suffix != ".npz" and suffix[1:].isalpha():
        raise ValueError(f"--out {path} must end in .png, .jpg or .npz, or be a folder")
    if path.is_dir() and any(path.glob("*.png")):
        raise FileExistsError(f"{path} already holds PNG files, which samples would mix with; name another")
    return "archive" if suffix == ".npz" else "folder"


def save_images(path: Path, images: Tensor, columns: int | None = None) -> None:
    kind = check_destination(path, len(images))
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "grid":
        with replacing(path) as file:
            Image.fromarray(_grid(images, columns)).save(file, GRID_FORMATS[path.suffix.lower()])
    elif kind == "archive":
        with replacing(path) as file:
            np.savez(file, images=images.numpy())
    else:
        path.mkdir(exist_ok=True)
        for index, image in enumerate(images):
            Image.fromarray(image.squeeze(2).numpy()).save(path / f"{index:06d}.png")


def smoothed(records: list[dict[str, float]]) -> tuple[Tensor, Tensor]:
    """Steps and losses, averaged down to at most 200 points."""
    table = torch.tensor([[record["step"], record["loss"]] for record in records])
    steps, losses = torch.stack([part.mean(0) for part in table.split(math.ceil(len(table) / 200))]).T
    return steps, losses


def plot_losses(path: Path, records: list[dict[str, float]], name: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel=name).plot(*smoothed(records), marker="." * (len(records) < 20))
    _save_figure(path, figure)
