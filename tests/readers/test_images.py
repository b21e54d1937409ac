"""Images from files and arrays."""

import json
import math

import numpy as np
import pytest
import torch

from fastmmd import data
from fastmmd.__main__ import main

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def score(capsys):
    def run(*arguments):
        main(["score", *map(str, arguments), "--json", "--device", "cpu"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def pictures(tmp_path):
    images = torch.randint(256, (6, 8, 8, 3), dtype=torch.uint8)
    (tmp_path / "pictures").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image.numpy()).save(tmp_path / "pictures" / f"{index}.png")
    return images, tmp_path / "pictures"


def test_image_modes_and_rotation(tmp_path):
    upright = np.zeros((8, 8, 3), np.uint8)
    upright[:4] = 255
    image, exif = Image.fromarray(upright), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90).save(tmp_path / "rotated.png", exif=exif)
    image.convert("L").save(tmp_path / "grey.PNG")
    image.convert("P").save(tmp_path / "palette.gif")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * upright, 255 - upright[..., 0]])).save(tmp_path / "alpha.png")
    for clutter in (".DS_Store", "._grey.png", "notes.txt"):
        (tmp_path / clutter).write_text("clutter")
    images = data.load_images(data.image_files(tmp_path))
    assert images.shape == (6, 8, 8, 1)
    assert (images == torch.from_numpy(upright[..., :1])).all()
    (tmp_path / "broken.jpg").write_text("not a picture")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        data.load_images(data.image_files(tmp_path))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: x / 127.5 - 1,
        lambda x: x.double(),
        lambda x: x.long(),
    ],
)
def test_image_arrays(convert, pictures):
    assert torch.equal(data.as_images(convert(pictures[0])), pictures[0])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (torch.zeros(5, 3, 8, 3), "--layout"),
        (torch.zeros(5, 8, 8, 8), "channels"),
        (torch.zeros(32, 32, 3), "one image"),
        (torch.zeros(5, 64), "N×H×W"),
        (torch.linspace(-2.1, 2.6, 128).view(2, 8, 8), "--value-range"),
        (torch.full((2, 8, 8), math.nan), "NaN"),
    ],
)
def test_ambiguous_image_arrays(array, message):
    with pytest.raises(ValueError, match=message):
        data.as_images(array)
