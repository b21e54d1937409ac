"""Both backends against the float64 reference. Every bound is the one in docs/accuracy.md."""

from functools import partial

import pytest
import torch

import fastmmd
from bench import accuracy, regimes
from bench.regimes import relative_error, value_and_gradients
from fastmmd import kernels, reference

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def assert_within_bounds(found, regime):
    assert accuracy.is_within_bounds(found, regime), found


@pytest.mark.parametrize("shape", accuracy.SHAPES, ids=str)
@pytest.mark.parametrize("regime", regimes.REGIMES)
def test_hard_regimes(regime, shape, backend, device):
    assert_within_bounds(accuracy.errors(regime, shape, backend, device), regime)


@pytest.mark.parametrize("kind", ["diagonal", "singular", "labels"])
@pytest.mark.parametrize("regime", ["plain", "close", "pixels"])
def test_other_kinds_of_weights(regime, kind, backend, device):
    assert_within_bounds(accuracy.errors(regime, (45, 38, 300), backend, device, kind), regime)


@pytest.mark.parametrize("rows", [1, 7, 64, 150])
@pytest.mark.parametrize(
    ("kind", "ridge"), [("dense", 1e-2), ("dense", 1e-6), ("singular", 1e-2), ("labels", 1e-2)]
)
def test_weights(rows, kind, ridge, backend, device):
    y = regimes.conditions(kind, rows)
    y = y + 1e4 if y.is_floating_point() else y
    weights = fastmmd.cmmd_weights(y.to(device), ridge=ridge, backend=backend)
    assert weights.dtype == torch.float32
    assert relative_error(weights, reference.cmmd_weights(y, ridge=ridge)) <= 1e-5


@pytest.mark.parametrize(("rows", "classes"), [(64, 1), (64, 8), (1024, 4)])
def test_weights_of_a_singular_kernel_match_the_closed_form(rows, classes, backend, device):
    labels = torch.arange(rows) % classes
    weights = fastmmd.cmmd_weights(100.0 * labels.to(device), ridge=1e-6, backend=backend)
    assert relative_error(weights, (labels[:, None] == labels) / (rows / classes + 1e-6) ** 2) <= 1e-5


@pytest.mark.parametrize(("n", "m", "features"), [(33, 21, 50), (259, 70, 12), (70, 259, 2)])
def test_every_gradient_of_weighted_mmd(n, m, features, backend, device):
    a, b, _ = regimes.make("plain", n, m, features)
    inputs = (a, b, torch.rand(n), torch.rand(m), torch.tensor([1.5, 6.0]))
    factors = torch.tensor([2.0, -1.0])

    def ours(a, b, u, v, sigmas):
        shares = fastmmd.mmd2(
            a, b, a_weights=u, b_weights=v, sigmas=sigmas, unbiased=True, per_sigma=True, backend=backend
        )
        return shares @ factors.to(device)

    def exact(a, b, u, v, sigmas):
        each = partial(reference.mmd2, a, b, a_weights=u, b_weights=v, unbiased=True)
        return 2 * each(sigmas=sigmas[0]) - each(sigmas=sigmas[1])

    assert_same(ours, exact, inputs, device)


@pytest.mark.parametrize(("n", "m"), [(40, None), (40, 27), (258, 66)])
def test_every_gradient_of_cmmd(n, m, backend, device):
    x, x_gen, _ = regimes.make("plain", n, m or n, 40)
    conditions = [regimes.conditions("dense", rows, seed) for seed, rows in enumerate((n, m)) if rows]

    def loss(function, x, x_gen, sigmas, y_sigmas, y, y_gen=None):
        return function(x, y, x_gen, y_gen, sigmas=sigmas, y_sigmas=y_sigmas)

    inputs = (x, x_gen, torch.tensor([3.0, 8.0]), torch.tensor(0.8), *conditions)
    assert_same(
        partial(loss, partial(fastmmd.cmmd, backend=backend)), partial(loss, reference.cmmd), inputs, device
    )


@pytest.mark.parametrize("shape", [(37, 20, 45), (260, 33, 20), (260, None, 20), (260, None, 2)], ids=str)
def test_gram_gradients(shape, backend, device):
    n, m, features = shape
    a, b, _ = regimes.make("plain", n, m or n, features)
    upstream = torch.randn(n, m or n)

    def loss(function, sigmas, *sets):
        return (function(*sets, sigmas=sigmas) * upstream.to(sigmas)).sum()

    inputs = (torch.tensor([2.0, 5.0]), a, b)[: 3 if m else 2]
    assert_same(
        partial(loss, partial(fastmmd.rbf_gram, backend=backend)),
        partial(loss, reference.rbf_gram),
        inputs,
        device,
    )


@pytest.mark.parametrize(("n", "m"), [(30, 19), (270, 100)])
def test_labels_on_both_sides(n, m, backend, device):
    x, x_gen, _ = regimes.make("plain", n, m, 20)
    y, y_gen = torch.randint(5, (n,)) * 10**12, torch.randint(1, 6, (m,)) * 10**12
    assert_same(partial(fastmmd.cmmd, backend=backend), reference.cmmd, (x, y, x_gen, y_gen), device)


def test_given_weights_need_not_be_symmetric(backend, device):
    def exact(x, weights, x_gen):
        return (
            weights * (reference.rbf_gram(x) + reference.rbf_gram(x_gen) - 2 * reference.rbf_gram(x, x_gen))
        ).sum()

    for rows, features in ((60, 200), (257, 10), (257, 2)):
        x, x_gen, _ = regimes.make("plain", rows, rows, features)
        inputs = (x, torch.randn(rows, rows) + torch.eye(rows), x_gen)
        assert_same(
            lambda x, w, x_gen: fastmmd.cmmd(x, None, x_gen, weights=w, backend=backend),
            exact,
            inputs,
            device,
            pair_weight=inputs[1].abs().sum().item(),
        )


@pytest.mark.parametrize("name", ["rke", "rrke", "vendi"])
def test_entropies_and_their_gradients(name, backend, device):
    a, b, _ = regimes.make("offset", 45, 30, 6)
    inputs = (torch.tensor(2.0), a, b)[: 3 if name == "rrke" else 2]
    ours, exact = partial(getattr(fastmmd, name), backend=backend), getattr(reference, name)
    assert_same(lambda s, *sets: ours(*sets, sigma=s), lambda s, *sets: exact(*sets, sigma=s), inputs, device)


@pytest.mark.parametrize(
    ("features", "sigma"), [(2, 3.0), (3, 1.0), (20, 3.0)], ids=["low rank", "between", "full rank"]
)
def test_rrke_on_each_route(features, sigma, device):
    a, b, _ = regimes.make("plain", 800, 830, features)
    found = fastmmd.rrke(a.to(device), b.to(device), sigma=sigma).item()
    assert found == pytest.approx(reference.rrke(a, b, sigma=sigma).item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["one row", "two rows", "two weights", "flat"])
def test_rounding_errors_that_do_not_average_out(kind, backend, device):
    """Plain float32 sums would miss the bound by up to ten times."""
    generator = torch.Generator().manual_seed(0)
    a, noise = torch.randn(2, 170 if backend == "torch" else 257, 12, generator=generator)
    b, weights = a + 1e-2 * noise, None
    if kind == "two weights":
        weights = torch.full((len(a),), 2.0**-20).index_fill_(0, torch.tensor([3, 77]), 1)
    elif kind == "flat":
        a, b = 2e-3 * a, 3e-3 * noise
    else:
        a, b = (rows[torch.arange(len(a)) % (1 if kind == "one row" else 2)] for rows in (a, b))
    truth = reference.mmd2(a, b, a_weights=weights, b_weights=weights).item()
    a, b, weights = (x if x is None else x.to(device) for x in (a, b, weights))
    found = fastmmd.mmd2(
        a,
        b,
        sigmas=fastmmd.PAPER_SIGMAS,
        a_weights=weights,
        b_weights=weights,
        per_sigma=kind == "two rows",
        backend=backend,
    )
    assert found.sum().item() == pytest.approx(truth, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("rows", [50, 260])
def test_an_outlier_whose_square_overflows(rows, backend, device):
    a, b, _ = regimes.make("plain", rows, rows, 200)
    a[3] = 1e25
    assert_same(partial(fastmmd.mmd2, backend=backend), reference.mmd2, (a, b), device)


KERNELS = {
    "laplace": lambda sigmas: kernels.Laplace(sigmas[-2:]),
    "matern32": lambda sigmas: kernels.Matern(sigmas[-3:]),
    "matern52": lambda sigmas: kernels.Matern(sigmas[-3], nu=2.5),
    "rational": lambda sigmas: kernels.RationalQuadratic(sigmas[-3], alpha=0.7),
    "multiquadric": lambda sigmas: kernels.RationalQuadratic(sigmas[-2:], alpha=0.5),
    "near gaussian": lambda sigmas: kernels.RationalQuadratic(sigmas[-4], alpha=1e5),
    "energy": lambda sigmas: kernels.Energy(),
    "energy 1.5": lambda sigmas: kernels.Energy(1.5),
    "polynomial": lambda sigmas: kernels.Polynomial(2),
    "linear": lambda sigmas: kernels.Linear(),
}


@pytest.mark.parametrize("regime", regimes.REGIMES)
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_in_the_hard_regimes(name, regime, backend, device):
    """The shapes take turns, so that each kernel and each regime meets every route."""
    turn = list(KERNELS).index(name) + regimes.REGIMES.index(regime)
    n, m, features = ((45, 38, 300), (170, 100, 19), (170, 100, 3))[turn % 3]
    a, b, sigmas = regimes.make(regime, n, n if regime == "close" else m, features)
    kernel = KERNELS[name](sigmas)
    exact = reference.gram(torch.cat([a, b]), kernel=kernel)
    size = 1 if hasattr(kernel, "sigmas") else max(1, exact.abs().mean().item())
    ours = partial(fastmmd.mmd2, kernel=kernel, unbiased=turn % 2 == 0, backend=backend)
    truth = partial(reference.mmd2, kernel=kernel, unbiased=turn % 2 == 0)
    weight = size + 100 * abs(truth(a, b).item())  # The bound adds its relative part to its absolute one.
    assert_same(ours, truth, (a, b), device, weight, 1e-3 if regime == "close" else 1e-4)
    gram = fastmmd.gram(a.to(device), b.to(device), kernel=kernel, backend=backend)
    assert (gram.cpu() - exact[:n, n:]).abs().max() <= 1e-4 * size


@pytest.mark.parametrize("name", ["laplace", "rational", "polynomial"])
def test_scores_scale_a_kernel_to_a_unit_diagonal(name, backend, device):
    a, b, _ = regimes.make("plain", 130, 30, 9)
    kernel = KERNELS[name]((2.0, 3.0, 5.0))
    for score, sets in (("rke", (a,)), ("vendi", (b,)), ("rrke", (a, b))):
        ours = partial(getattr(fastmmd, score), kernel=kernel, backend=backend)
        assert_same(ours, partial(getattr(reference, score), kernel=kernel), sets, device, 30)


@pytest.mark.parametrize("rows", [(65, 160), (20, 31)])
def test_close_sets_with_separate_labels(rows, backend, device):
    x, x_gen = (0.01 * torch.randn(count, 5) for count in rows)
    y, y_gen = (torch.randint(3, (count,)) for count in rows)
    weight = reference.cmmd_weights(y).sum().item()
    assert_same(partial(fastmmd.cmmd, backend=backend), reference.cmmd, (x, y, x_gen, y_gen), device, weight)


def test_weight_gradients_under_a_flat_kernel(backend, device):
    a, b = torch.randn(64, 9) + 50, torch.randn(4, 9) + 50

    def loss(function, a, b, u, v):
        return function(a, b, a_weights=u, b_weights=v, sigmas=90)

    ours, inputs = partial(fastmmd.mmd2, backend=backend), (a, b, torch.rand(64), torch.rand(4))
    assert_same(partial(loss, ours), partial(loss, reference.mmd2), inputs, device)


def assert_same(ours, exact, inputs, device, pair_weight=1, gradient_bound=1e-4):
    value, gradients = value_and_gradients(ours, *(x.to(device) for x in inputs))
    truth, true_gradients = value_and_gradients(
        exact, *(x.double() if x.is_floating_point() else x for x in inputs)
    )
    assert value.item() == pytest.approx(truth.item(), rel=3e-5, abs=3e-7 * pair_weight)
    assert max(map(relative_error, gradients, true_gradients)) <= gradient_bound


@pytest.mark.parametrize("features", [1, 40])
@pytest.mark.parametrize("repeated", [False, True], ids=["distinct rows", "repeated rows"])
def test_close_sets_in_another_order(repeated, features, backend, device):
    x = torch.randn(128, features)[torch.arange(128) % (5 if repeated else 128)]
    x_gen, weights = (x + 1e-4 * torch.randn_like(x))[torch.randperm(128)], torch.full((128, 128), 128.0**-2)
    ours = partial(fastmmd.cmmd, weights=weights.to(device), backend=backend)
    assert_same(lambda x, x_gen: ours(x, None, x_gen), reference.mmd2, (x, x_gen), device)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("shape", [(200, 64), (200, 3), (40, 64)], ids=str)
def test_a_bad_row_spoils_only_its_own_entries(shape, bad, backend, device):
    clean = torch.randn(shape)
    expected = reference.rbf_gram(clean).float()
    for row in range(0, shape[0], 1 if backend == "torch" and bad != torch.inf else 37):
        x, spoiled = clean.clone(), expected.clone()
        x[row, 0], spoiled[row], spoiled[:, row] = bad, torch.nan, torch.nan
        found = fastmmd.rbf_gram(x.to(device), backend=backend).cpu()
        if bad == torch.inf:  # Its entries may also take their limit.
            found[spoiled.isnan() & (found == 0)] = torch.nan
        torch.testing.assert_close(found, spoiled, rtol=0, atol=1e-4, equal_nan=True)
