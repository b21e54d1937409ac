"""The default bandwidths' scale, bandwidths from some of the rows, and batches that lack a group."""

from functools import partial

import pytest
import torch

import fastmmd
from bench import regimes
from fastmmd import kernels, reference


def paper_times(factor):
    return [factor * sigma for sigma in fastmmd.PAPER_SIGMAS]


def apart(distance, rows=40, features=64):
    return torch.randn(rows, features) * distance / (2 * features) ** 0.5


def assert_same(found, expected, *sets):
    found, expected = (regimes.value_and_gradients(loss, *sets) for loss in (found, expected))
    assert found[0].cpu() == pytest.approx(expected[0].item(), rel=3e-5, abs=3e-7)
    assert max(map(regimes.relative_error, found[1], expected[1])) <= 1e-4


SCALES = {
    "ordinary": (lambda: (apart(30), apart(30)), 1),
    "nearly too far": (lambda: (apart(185), apart(185)), 1),
    "just too far": (lambda: (apart(250), apart(250)), 8),
    "far": (lambda: (apart(1000), apart(1000)), 32),
    "a fresh generator": (lambda: (apart(1000), apart(1e-3)), 32),
    "a fresh generator, ordinary data": (lambda: (apart(10), apart(1e-3)), 1),
    "a constant generator": (lambda: (apart(2048), torch.zeros(40, 64)), 64),
    "nearly too near": (lambda: (apart(0.05), apart(0.01)), 1),
    "near": (lambda: (apart(2**-5), apart(0.001)), 2**-10),
    "far clusters": (lambda: [apart(10) + 1e3 * (torch.arange(40) // 10)[:, None] for _ in "ab"], 1),
    "far from each other alone": (lambda: (apart(10), apart(10) + 100), 1),
    "an outlier": (lambda: (apart(10).index_fill(0, torch.tensor(0), 1e8), apart(10)), 1),
    "repeated rows": (lambda: (apart(1000, 3).repeat(13, 1), apart(1000, 2).repeat(9, 1)), 32),
    "few rows": (lambda: (apart(1000, 2), apart(1, 1)), 32),
    "many rows": (lambda: (apart(1000, 140, 40), apart(1000, 20, 40)), 32),
    "huge": (lambda: (apart(2.0**80), apart(1)), 2.0**75),
    "minute": (lambda: (apart(2.0**-80), apart(2.0**-82)), 2.0**-85),
}


@pytest.mark.parametrize("name", SCALES)
def test_default_bandwidths_move_only_if_they_are_blind(name, backend, device):
    make, factor = SCALES[name]
    a, b = (rows.to(device) for rows in make())
    for sets in (a, b), (b, a):
        assert_same(
            partial(fastmmd.mmd2, backend=backend), partial(reference.mmd2, sigmas=paper_times(factor)), *sets
        )


@pytest.mark.parametrize("rows", [3, 20])
def test_each_problem_has_its_own_scale(rows, backend, device):
    factors = [1, 32, 2**-12, 1, 1024]
    a, b = (torch.stack([apart(32 * factor, rows, 200) for factor in factors]).to(device) for _ in "ab")
    expected = [
        reference.mmd2(x, y, sigmas=paper_times(f)).item() for x, y, f in zip(a, b, factors, strict=True)
    ]
    assert fastmmd.mmd2(a, b, batch_dims=1, backend=backend).tolist() == pytest.approx(expected, rel=3e-5)


def compiled(loss):
    torch.compiler.reset()
    return torch.compile(loss, fullgraph=True, backend="aot_eager")


def penalised(loss):
    return lambda a, b: torch.autograd.grad(loss(a, b), b, create_graph=True)[0].square().sum()


LABELS = torch.arange(40) % 3
FORMS = {
    "module": lambda **given: fastmmd.MMDLoss(**given),
    "each bandwidth": lambda **given: (
        lambda a, b: fastmmd.mmd2(a, b, per_sigma=True, **given) @ torch.arange(7.0)
    ),
    "cmmd": lambda **given: lambda a, b: fastmmd.CMMDLoss(**given)(a, LABELS, b),
    "compiled": lambda **given: compiled(partial(fastmmd.mmd2, **given)),
    "vmap": lambda **given: lambda a, b: torch.vmap(partial(fastmmd.mmd2, **given))(a[None], b[None])[0],
    "penalty": lambda **given: penalised(partial(fastmmd.mmd2, **given)),
    "weighted penalty": lambda **given: penalised(partial(fastmmd.mmd2, a_weights=LABELS, **given)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_losses_has_the_scale(form):
    assert_same(FORMS[form](), FORMS[form](sigmas=paper_times(32)), apart(1000), apart(1000))


def test_the_metric_has_the_scale_of_the_loss():
    metrics = pytest.importorskip("fastmmd.metrics")
    fixed = apart(20)
    with_reference, without = metrics.MMD(fixed), metrics.MMD()
    for rows in apart(20), apart(1000), apart(20):
        expected = pytest.approx(fastmmd.mmd2(rows, fixed).item(), rel=1e-4)
        assert with_reference(rows).item() == expected and without(rows, fixed).item() == expected


def test_given_bandwidths_and_gram_matrices_never_move():
    a, b = apart(1000), apart(1000)
    assert fastmmd.mmd2(a, b, sigmas=fastmmd.PAPER_SIGMAS).item() == pytest.approx(14 / 40)
    assert fastmmd.rbf_gram(a, b).max() < 1e-10


def test_wide_features_and_raw_pixels_are_told_apart_and_learned():
    a, b = 20 * torch.randn(2, 64, 512).relu()
    assert fastmmd.mmd2(a, 1.5 * b) > 1.2 * fastmmd.mmd2(a, b)
    pixels = torch.randint(256, (2, 64, 3072)).float()
    assert fastmmd.mmd2(pixels[0], pixels[1] / 4) > 10 * fastmmd.mmd2(*pixels)
    gain = torch.tensor(1.5, requires_grad=True)
    optimiser = torch.optim.SGD([gain], 0.2)
    for _ in range(50):
        optimiser.zero_grad()
        fastmmd.mmd2(a, gain * b).backward()
        optimiser.step()
    assert gain.item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("sigmas", [None, "ladder", "median"])
@pytest.mark.parametrize(("rows", "features"), [(5, 3), (30, 40), (200, 3), (200, 40)])
@pytest.mark.parametrize("learned", [False, True])
def test_rows_of_weight_zero_change_no_bandwidth(learned, rows, features, sigmas, backend, device):
    a, b = (apart(1000, rows, features).to(device) for _ in "ab")
    weights = (torch.rand(rows, device=device) + 0.1) * (torch.arange(rows, device=device) % 5 > 2)
    kept, padded = weights > 0, a.where(weights[:, None] > 0, a / 1e3)
    padded[0] = torch.nan
    loss = partial(fastmmd.mmd2, sigmas=sigmas, backend=backend)
    assert_same(
        partial(loss, padded, a_weights=weights.requires_grad_(learned)),
        partial(loss, a[kept], a_weights=weights[kept]),
        b,
    )


def test_a_sampled_median_passes_over_them_too():
    a, b, weights = torch.randn(5000, 1), torch.randn(2000, 1) + 1, torch.arange(5000) % 2
    padded = fastmmd.mmd2(a.where(weights[:, None] > 0, 1e3), b, a_weights=weights, sigmas="median")
    assert padded.item() == pytest.approx(fastmmd.mmd2(a[1::2], b, sigmas="median").item(), rel=1e-5)


@pytest.mark.parametrize("sigmas", [None, "ladder", "median"])
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("rows", [4, 140])
def test_a_batch_may_lack_a_group(rows, unbiased, sigmas, backend, device):
    a, b = (torch.randn(2, rows, 3, device=device, requires_grad=True) for _ in "ab")
    weights = torch.ones(2, rows, device=device)
    weights[0, int(unbiased) :] = 0
    options = {"sigmas": sigmas, "unbiased": unbiased, "backend": backend}
    loss = fastmmd.mmd2(a, b, b_weights=weights, batch_dims=1, **options)
    assert loss[0] == 0 and loss[1].item() == pytest.approx(
        fastmmd.mmd2(a[1], b[1], **options).item(), abs=1e-6
    )
    for gradient in torch.autograd.grad(loss.sum(), (a, b)):
        assert not gradient[0].any() and gradient[1].all()


CONSTANT = torch.full((20, 2), 0.3)
LACKING = {
    "no row": lambda z: fastmmd.mmd2(z, z + 1, b_weights=torch.zeros(20), sigmas="median"),
    "no row of either": lambda z: fastmmd.mmd2(z, z, a_weights=LABELS[:20] < 0, b_weights=torch.zeros(20)),
    "one row": lambda z: fastmmd.mmd2(z, z[:1], b_weights=torch.ones(1), unbiased=True),
    "equal rows": lambda z: fastmmd.mmd2(CONSTANT, CONSTANT + z - z.detach(), sigmas="ladder"),
    "hsic": lambda z: fastmmd.hsic(z, CONSTANT),
    "hsic, in the constant side": lambda z: fastmmd.hsic(LABELS[:20].float(), CONSTANT + z - z.detach()),
    "unbiased hsic": lambda z: fastmmd.hsic(z, CONSTANT, unbiased=True),
}


@pytest.mark.parametrize("way", [lambda loss: loss, compiled, lambda f: lambda z: torch.vmap(f)(z[None])[0]])
@pytest.mark.parametrize("name", LACKING)
def test_it_is_zero_however_it_is_called(name, way):
    z = torch.zeros(20, 2) if "equal" in name or "constant" in name else torch.randn(20, 2)
    value, (gradient,) = regimes.value_and_gradients(way(LACKING[name]), z)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    "y_kernel", [None, kernels.Laplace("ladder"), kernels.Linear(), kernels.Energy()], ids=str
)
@pytest.mark.parametrize("rows", [20, 300])
def test_hsic_of_a_constant_side(rows, y_kernel, backend, device):
    constant = torch.full((rows, 12), 0.3, device=device)
    loss = partial(fastmmd.hsic, y=constant, y_kernel=y_kernel, backend=backend)
    value, (gradient,) = regimes.value_and_gradients(loss, torch.randn(rows, 3, device=device))
    assert value == 0 and not gradient.any()


def test_weights_that_learn_get_no_such_zero():
    a, zeros = torch.randn(4, 2), torch.zeros(4, requires_grad=True)

    def loss(weights):
        return fastmmd.mmd2(a, a + 1, a_weights=weights)

    with pytest.raises(ValueError, match="a_weights require a gradient, so they must have a positive sum"):
        loss(zeros)
    assert compiled(loss)(zeros).isnan() and torch.vmap(loss)(zeros[None]).isnan()


def test_a_bandwidth_from_equal_rows_is_one(backend, device):
    rows = torch.full((6, 2), 0.3, device=device)
    assert fastmmd.median_sigma(rows, backend=backend) == 1
    assert fastmmd.sigma_ladder(rows, count=3, ratio=4, backend=backend).tolist() == [0.5, 1, 2]


def test_each_group_may_have_its_own_bandwidth():
    a, b = torch.randn(2, 32, 20, 4)
    sigmas = fastmmd.median_sigma(a, b, batch_dims=1)
    assert sigmas.shape == (32, 1)
    found = fastmmd.mmd2(a, b, sigmas=sigmas, batch_dims=1)
    torch.testing.assert_close(found, fastmmd.mmd2(a, b, sigmas="median", batch_dims=1))
    assert found.mean().item() == pytest.approx(0.042, abs=0.001)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("levels", [2, 3, 10, 10_000])
@pytest.mark.parametrize("rows", [2, 3, 4, 7, 18, 65, 130])
def test_the_median_is_exact_among_ties_and_zeros(rows, levels, dtype):
    points = torch.randint(levels, (12, rows, 1)).to(dtype)
    for found, own in zip(fastmmd.median_sigma(points, batch_dims=1), points, strict=True):
        distances = torch.pdist(own.double())
        expected = distances.quantile(0.5) or (
            distances[distances > 0].quantile(0.5) if distances.any() else 1
        )
        assert found.item() == pytest.approx(float(expected), rel=1e-6)
