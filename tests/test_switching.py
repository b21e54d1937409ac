"""Runs each line of the table in docs/switching.md."""

import re
from functools import partial

import pytest
import torch
from processes import ROOT

import fastmmd

EXPECTED = {
    "GeomLoss": 0.497139,
    "Ignite": 0.604327,
    "alibi-detect": 0.365211,
    "frouros": 0.365211,
    "MMD-GAN": 0.994278,
    "CLIP-MMD": 60.4431,
    "Domain adaptation": 3.8851,
    "GeomLoss, energy": 1.75,
    "dcor": 3.5,
    "torchmetrics": 653.0,
    "scoringrules, energy": 3.157222,
    "scoringrules, CRPS": 2.0,
    "scoringrules, Gaussian": 0.753725,
}


@pytest.mark.parametrize("library", EXPECTED)
def test_the_documented_line_gives_the_same_number(library, backend, device):
    guide = (ROOT / "docs" / "switching.md").read_text(encoding="utf-8")
    line, stated = re.search(rf"^\| {library} .*\| `([^`]+)` \| ([\d.]+) \|$", guide, re.MULTILINE).groups()
    a, b = torch.tensor([[0.0, 1.0], [2.0, 4.0]], device=device)
    names = {"a": a, "b": b, "blur": 1, "var": 1, "sigma": 1, "sigmas": [1], **vars(fastmmd.kernels)}
    names["mmd2"] = lambda *sets, **options: fastmmd.mmd2(*sets, **options, backend=backend)
    names["kernel_score"] = partial(fastmmd.kernel_score, backend=backend)
    names |= {"obs": a[None], "fct": torch.stack([b, b.flip(0)])[None]}
    assert float(stated) == EXPECTED[library]
    last_digit = 10.0 ** -len(stated.partition(".")[2])
    assert eval(line, names).item() == pytest.approx(EXPECTED[library], abs=last_digit)
