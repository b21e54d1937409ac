"""The same pictures, saved in different ways: MMD² is 0, or the command names the flag that settles it."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch

from fastmmd import data
from fastmmd.__main__ import main

Image = pytest.importorskip("PIL.Image")
GREY = np.random.default_rng(0).integers(256, size=(6, 8, 10), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(6, 8, 10, 3), dtype=np.uint8)
FLAGS = (GREY > 127).astype(np.uint8)


def files(images, suffix=".png"):
    def save(path):
        path.mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image).save(path / f"{index}{suffix}")
        return path

    return save


def array(images):
    return lambda path: np.save(path, images) or path.with_suffix(".npy")


def pages(path):
    path.mkdir()
    first, *others = map(Image.fromarray, GREY)
    first.save(path / "stack.tif", save_all=True, append_images=others)
    return path


@pytest.fixture
def discrepancy(capsys, tmp_path):
    def run(first, second, *flags):
        main(["score", str(first), str(second), *flags, "--sigma", "3", "--json", "--device", "cpu"])
        return json.loads(capsys.readouterr().out)["mmd2"]

    return run


PIXELS = ["--features", "pixels"]
PAIRS = {
    "float TIFF": (files((GREY / 255).astype(np.float32), ".tif"), array(GREY), [], None),
    "int32 TIFF": (files(GREY.astype(np.int32), ".tif"), array(GREY), [], None),
    "8 of 16 bits": (files(GREY.astype(np.uint16)), array(GREY), [], None),
    "12 of 16 bits": (
        files((GREY / 255 * 4095).round().astype(np.uint16)),
        array(GREY),
        [],
        ["--value-range", "12bit"],
    ),
    "16-bit array": (array(GREY.astype(np.uint16) * 257), files(GREY), [], None),
    "0 and 1": (array(FLAGS), array(FLAGS * 255), PIXELS, ["--value-range", "unit"]),
    "0 and 1 in files": (files(FLAGS), array(FLAGS * 255), [], ["--value-range", "unit"]),
    "one range for two": (array(COLOUR / 127.5 - 1), array(COLOUR), ["--value-range", "signed"], None),
    "two float ranges": (
        array(COLOUR / 127.5 - 1),
        array(COLOUR / 255),
        ["--value-range", "signed"],
        ["--value-range", "signed,unit"],
    ),
    "one layout for two": (array(COLOUR.transpose(0, 3, 1, 2)), array(COLOUR), ["--layout", "nchw"], None),
    "two layouts": (array(COLOUR.transpose(0, 3, 1, 2)), array(COLOUR), [], PIXELS),
    "two ranges": (array(COLOUR / 255), array(COLOUR), [], PIXELS),
    "overshoot": (
        array(np.select([GREY == 0, GREY == 255], [-0.02, 1.01], GREY / 255)),
        files(GREY),
        [],
        None,
    ),
    "cropped alike": (array(COLOUR), files(COLOUR), ["--size", "5"], None),
    "pages": (pages, array(GREY), [], None),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_same_pictures(name, discrepancy, tmp_path):
    first, second, flags, settling = PAIRS[name]
    paths = first(tmp_path / "a"), second(tmp_path / "b")
    if settling:
        with pytest.raises(SystemExit, match=settling[0]):
            discrepancy(*paths, *flags)
    assert discrepancy(*paths, *flags, *(settling or [])) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("repeats", [1, 30])
def test_a_network_sees_files_and_arrays_alike(repeats, discrepancy, tiny_dinov2, tmp_path):
    images = COLOUR.repeat(repeats, 1).repeat(repeats, 2)
    paths = array(images)(tmp_path / "a"), files(images)(tmp_path / "b")
    assert discrepancy(*paths, "--features", tiny_dinov2) == pytest.approx(0, abs=1e-7)


def test_no_picture_is_passed_over(tmp_path):
    folder = files(COLOUR[:2])(tmp_path / "a")
    Image.fromarray(COLOUR[2]).save(folder / "2.avif")
    assert len(data.load_images(str(folder))) == 3 and len(data.load_images(str(folder / "0.png"))) == 1
    (folder / "3.heic").write_bytes(b"not for Pillow")
    with pytest.raises(ValueError, match=r"3\.heic"):
        data.load_images(folder)


def test_colour_files_that_pillow_would_read_as_black(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in COLOUR[0])
    parts = (
        chunk(b"IHDR", struct.pack(">2I5B", 10, 8, 16, 2, 0, 0, 0)),
        chunk(b"IDAT", zlib.compress(lines)),
        chunk(b"IEND", b""),
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    with pytest.raises(ValueError, match="only their low bits"):
        data.load_images(tmp_path)


def test_score_gives_the_unbiased_figure_and_takes_a_kernel(capsys, tmp_path):
    paths = [str(array(rows)(tmp_path / name)) for name, rows in (("a", [0.0, 1.0]), ("b", [2.0, 4.0]))]
    main(["score", *paths, "--sigma", "1", "--device", "cpu"])
    assert "use the unbiased" in capsys.readouterr().out
    main(["score", *paths, "--sigma", "1", "--json", "--device", "cpu"])
    assert json.loads(capsys.readouterr().out)["mmd2_unbiased"] == pytest.approx(0.365211, abs=1e-6)
    main(["score", *paths, "--kernel", "energy", "--json", "--device", "cpu"])
    assert json.loads(capsys.readouterr().out)["mmd2"] == pytest.approx(3.5)


def test_a_file_larger_than_memory_gets_one_line(monkeypatch, discrepancy, tmp_path):
    monkeypatch.setattr("fastmmd._cli.sets.load_array", lambda *given: torch.zeros(1).expand(10**7, 10**6))
    with pytest.raises(SystemExit, match=r"out of memory: .*a\.npy needs 80,000\.0 GB"):
        discrepancy(tmp_path / "a.npy", tmp_path / "a.npy")
