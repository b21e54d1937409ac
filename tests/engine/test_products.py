"""The gram matrix times vectors, with its tiles never stored."""

import builds
import pytest
import torch

import fastmmd
from bench import regimes
from fastmmd import reference
from fastmmd._engine import ops, tiles
from fastmmd._engine.cpu import library
from fastmmd._engine.task import Options
from fastmmd._losses.bandwidths import bind
from fastmmd.kernels import Gaussian, Laplace, Polynomial


@pytest.fixture
def no_stored_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "gram_tile", None)


def check(kernel, a, b, width, backend):
    vectors = torch.randn(*b.shape[:2], width).to(b)
    options = Options(backend)
    ours = ops.product(bind(kernel, [a, b], options), a, b, vectors, options)
    gram = torch.stack(
        [reference.gram(x.double(), y.double(), kernel=kernel) for x, y in zip(a, b, strict=True)]
    )
    size = (gram.square() @ vectors.double().square()).sqrt().max()
    assert (ours - gram @ vectors.double()).abs().max() <= (
        1e-5 if a.dtype == torch.float32 else 1e-12
    ) * size


@pytest.mark.parametrize("build", builds.NAMES)
def test_the_loops(build, monkeypatch, no_stored_tiles):
    monkeypatch.setattr(library, "loops", builds.load(build, monkeypatch))
    a, b = torch.randn(2, 1, 531, 11)
    check(Gaussian(3.0), a, a, 5, "torch")
    check(Laplace(3.0), a[:, :70], b, 67, "torch")
    check(Polynomial(), *torch.randn(2, 3, 41, 2), 1, "torch")
    check(Gaussian([1.0, 3.0]), *[a[:, :75].double()] * 2, 9, "torch")


@pytest.mark.parametrize("regime", ["plain", "clusters", "close"])
@pytest.mark.parametrize("features", [20, 150])
def test_each_backend_fuses_it(regime, features, backend, device, request):
    if request.node.callspec.params["backend"] != "torch-ops-only":
        request.getfixturevalue("no_stored_tiles")
    a, b, sigmas = regimes.make(regime, 140, 140, features)
    a, b = (torch.stack([rows, rows.flip(0)]).to(device) for rows in (a, b))
    check(Gaussian(sigmas), a, b[:, :131], 48, backend)
    check(Gaussian(sigmas), a, a, 3, backend)


def test_a_nan_spoils_only_the_rows_that_it_meets(backend, device):
    a, b = torch.randn(2, 140, 20, device=device)
    a[7, 0] = torch.nan
    result = fastmmd.kernel_matmul(a, b, b, kernel=Gaussian(4.0), backend=backend)
    assert result.isnan().any(1).nonzero().tolist() == [[7]]
