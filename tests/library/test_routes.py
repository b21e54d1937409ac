"""Which route runs, and that the states of training stay on the fast ones."""

import warnings
from functools import partial

import pytest
import torch

import fastmmd
from bench import accuracy, regimes
from bench.inputs import two_sets
from fastmmd import _express, kernels, reference
from fastmmd.backends import dispatch, tiled
from fastmmd.backends.cpu import library
from fastmmd.backends.plan import ROUTES, Device, Work, plan
from fastmmd.backends.tasks import BuildError

needs_loops = pytest.mark.skipif(library.loops is None, reason="the C++ loops were not built")


def loss(rows, features, **options):
    return lambda device, **how: fastmmd.mmd2(
        *torch.randn(2, rows, features, device=device), **options, **how
    )


def diagonal(device, **how):
    x, x_gen = torch.randn(2, 9, 50, device=device)
    return fastmmd.cmmd(x, None, x_gen.requires_grad_(), weights=torch.eye(9, device=device), **how)


def weights(rows):
    return lambda device, **how: fastmmd.cmmd_weights(torch.randn(rows, 2, device=device), **how)


TAKEN = {
    "cpu-paired": diagonal,
    "cpu-few-rows": loss(64, 3072),
    "cpu-direct": loss(600, 3),
    "cpu-tiled": loss(600, 9),
    "cpu-solve": weights(128),
    "triton-few-rows": loss(9, 70),
    "triton-direct": loss(257, 3),
    "triton-halves": loss(257, 256),
    "triton-tiled": loss(257, 9),
    "triton-solve": weights(9),
    "torch-paired": diagonal,
    "torch-tiled": loss(9, 70),
    "torch-solve": weights(9),
}


@pytest.mark.parametrize("name", ROUTES)
def test_each_route_is_taken(name, routes, steer, device):
    family = name.partition("-")[0]
    if family == "triton":
        pytest.importorskip("triton")
        steer(capability=90 if name == "triton-halves" else 86)
    elif family == "cpu" and library.loops is None:
        pytest.skip("the C++ loops were not built")
    else:
        device = "cpu"
        steer(kind="cpu", loops=family == "cpu")
    TAKEN[name](device, backend="triton" if family == "triton" else "torch")
    assert routes[-1] == name


@pytest.mark.parametrize(
    ("shape", "card", "expected"),
    [
        *(((64, 64, 3072), card, "triton-few-rows") for card in (75, 89, 90)),
        *(((16_384, 16_384, 768), card, "triton-halves") for card in (75, 80, 90)),
        *(((16_384, 16_384, 768), card, "triton-tiled") for card in (86, 89, 120)),
        ((16_384, 16_384, 64), 90, "triton-tiled"),
        ((16_384, 16_384, 3), 90, "triton-direct"),
    ],
)
def test_the_plan_for_a_card_that_is_not_there(shape, card, expected):
    assert plan(Work("pair_sum", 1, *shape), Device("cuda", card)) == expected
    assert plan(Work("pair_sum", 1, *shape, backend="torch"), Device("cuda", card)) == "torch-tiled"


@pytest.mark.parametrize(
    "kernel", [kernels.Gaussian(fastmmd.PAPER_SIGMAS), kernels.Gaussian("median"), kernels.Energy()], ids=str
)
@pytest.mark.parametrize("data", ["equal means", "clusters", "untrained", "far clusters"])
def test_training_states_need_no_redo_and_little_repair(data, kernel, backend, device, monkeypatch):
    a, b = (
        regimes.make("clusters", 400, 400, 48)[:2] if data == "far clusters" else two_sets(data, 400, 48, 0)
    )
    if (data, getattr(kernel, "sigmas", 0)) == ("far clusters", "median"):
        b = torch.cat([b, b[:80:2] + 0.5])  # With equal shares in each cluster, this gradient truly cancels.
    run, tiles, seen = tiled._PairSum.run, tiled._Sweep.tiles, []

    def watched_run(self):
        sums, unsound = run(self)
        assert self.sweep.sets[0].dtype == torch.float32 or (backend, device) == ("torch", "cuda")
        assert unsound is None or not unsound.any()
        return sums, unsound

    def watched_tiles(self, *sides, **options):
        for *spans, tile in tiles(self, *sides, **options):
            near = torch.cdist(tile.left.rows, tile.right.rows) ** 2 < 0.05 * (
                tile.left.norms[..., None] + tile.right.norms
            )
            seen.append(near.float().mean().item())
            yield *spans, tile

    kernel = (
        kernels.Gaussian(fastmmd.median_sigma(a, b).item())
        if getattr(kernel, "sigmas", 0) == "median"
        else kernel
    )
    monkeypatch.setattr(tiled._PairSum, "run", watched_run)
    monkeypatch.setattr(tiled._Sweep, "tiles", watched_tiles)
    with accuracy.tiled_beyond(0, device, backend):
        found = regimes.value_and_gradients(
            partial(fastmmd.mmd2, a.to(device), kernel=kernel, backend=backend), b.to(device)
        )
    expected = regimes.value_and_gradients(partial(reference.mmd2, a, kernel=kernel), b.double())
    assert regimes.relative_error(found[1][0], expected[1][0]) <= 1e-4
    assert sum(seen) / len(seen) < 0.01


def test_only_a_failure_to_build_demotes_and_only_that_route(monkeypatch, routes, steer, device):
    launch = pytest.importorskip("fastmmd.backends.triton.launch")
    real, failure = launch.run, RuntimeError("an illegal memory access")

    def run(kernel, entry, *rest):
        if entry == "terms":
            raise failure
        real(kernel, entry, *rest)

    monkeypatch.setattr(launch, "run", run)
    monkeypatch.setattr(dispatch, "_unbuilt", {})
    steer(kind="cuda", capability=86)
    a, b = torch.tensor([[0.0, 1.0], [2.0, 4.0]], device=device)
    with pytest.raises(RuntimeError, match="illegal"):
        fastmmd.mmd2(a, b, sigmas=1)
    assert not dispatch._unbuilt
    failure = BuildError("ptxas failed")
    with pytest.raises(RuntimeError, match="ptxas failed"):
        fastmmd.mmd2(a, b, backend="triton")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [fastmmd.mmd2(a, b, sigmas=1).item() for _ in range(2)]
    assert values == pytest.approx([0.994278] * 2, abs=1e-6)
    assert sum("ptxas failed" in str(warning.message) for warning in caught) == 1
    assert routes == ["triton-direct"] * 2


@needs_loops
def test_a_route_can_be_avoided_by_name(monkeypatch, routes):
    monkeypatch.setattr(dispatch, "avoided", dispatch.avoided.__wrapped__)
    monkeypatch.setenv("FASTMMD_AVOID", "cpu-few-rows, cpu-direct")
    fastmmd.mmd2([0.0], [1.0])
    assert routes == ["cpu-tiled"]
    monkeypatch.setenv("FASTMMD_AVOID", "fast")
    with pytest.raises(ValueError, match="FASTMMD_AVOID holds fast"):
        fastmmd.mmd2([0.0], [1.0])


def test_a_kernel_that_only_kernels_py_knows_runs_on_every_backend(backend, device, monkeypatch):
    class Other(kernels.Laplace):
        def _profile(self):
            return kernels._Profile("other")

    monkeypatch.setitem(kernels._FORMULAS, "other", kernels._FORMULAS["laplace"]._replace(compiled=False))
    a, b, _ = regimes.make("plain", 30, 20, 3)
    found = regimes.value_and_gradients(
        partial(fastmmd.mmd2, kernel=Other(2), backend=backend), a.to(device), b.to(device)
    )
    expected = regimes.value_and_gradients(
        partial(reference.mmd2, kernel=kernels.Laplace(2)), a.double(), b.double()
    )
    assert max(map(regimes.relative_error, (found[0], *found[1]), (expected[0], *expected[1]))) <= 1e-5


def test_only_cpu_and_cuda_calls_are_remembered():
    """Apple's tensors are worked on by the CPU, whose loops must never be handed their addresses."""
    rows, kernel = torch.zeros(3, 2), kernels.Energy()
    assert _express.key_of(rows, rows, None, kernel) and not _express.key_of(
        *[rows.to("meta")] * 2, None, kernel
    )
