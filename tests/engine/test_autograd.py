"""The ops under autograd, torch.compile and CUDA graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastmmd
from fastmmd import kernels
from fastmmd._engine import plans, primitive
from fastmmd._engine.task import Options, Task

LOSSES = {
    "mmd2": lambda a, b, y, **how: fastmmd.mmd2(a, b, **how),
    "weighted": lambda a, b, y, **how: fastmmd.mmd2(
        a, b, a_weights=y[:, 0].exp(), unbiased=True, per_sigma=True, sigmas=y[0].exp(), **how
    ),
    "cmmd": lambda a, b, y, **how: fastmmd.cmmd(a, y, b, **how),
    "separate": lambda a, b, y, **how: fastmmd.cmmd(a, y, b[1:], y[1:] + 0.5, **how),
    "cached": lambda a, b, y, **how: fastmmd.cmmd(a, None, b, weights=fastmmd.cmmd_weights(y, **how), **how),
    "labels": lambda a, b, y, **how: fastmmd.cmmd(a, y[:, 0] > 0, b, **how),
    "gram": lambda a, b, y, **how: fastmmd.rbf_gram(a, b, **how),
    "draws": lambda a, b, y, **how: fastmmd.cmmd(
        a, y, torch.cat([b, b * b]), draws=2, kernel=kernels.Energy(), **how
    ),
    "matmul": lambda a, b, y, **how: fastmmd.kernel_matmul(a, b, y, kernel=kernels.Matern(2), **how),
    "hsic": lambda a, b, y, **how: fastmmd.hsic(a, y, sigmas=2.0, y_kernel=kernels.Energy(), **how),
    "cka": lambda a, b, y, **how: fastmmd.cka(a, b, unbiased=True, **how),
    "fixed conditions": lambda a, b, y, **how: fastmmd.cmmd(
        a, torch.arange(len(a), device=a.device) / 2, b, **how
    ),
    "rke": lambda a, b, y, **how: fastmmd.rke(a, sigma=[1, 2], **how),
}
HEURISTICS = {
    "median": lambda a, b, y, **how: fastmmd.mmd2(a, b, sigmas="median", **how),
    "ladder": lambda a, b, y, **how: fastmmd.mmd2(a, b, sigmas="ladder", **how),
    "median hsic": lambda a, b, y, **how: fastmmd.hsic(a, y, **how),
}
EVERY = LOSSES | HEURISTICS
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def leaves(device, dtype=torch.float32, rows=5, features=3):
    return [
        torch.randn(rows, width, device=device, dtype=dtype, requires_grad=True)
        for width in (features, features, 2)
    ]


def outcome(loss, inputs, **how):
    value = loss(*inputs, **how)
    return value.detach(), *torch.autograd.grad(
        value.sum(), inputs, allow_unused=True, materialize_grads=True
    )


@pytest.mark.parametrize("name", LOSSES)
def test_gradcheck(name, backend, device):
    def loss(*inputs):
        return LOSSES[name](*inputs, backend=backend)

    assert torch.autograd.gradcheck(loss, leaves(device, torch.float64), fast_mode=backend == "triton")


def test_backward_twice_and_after_inference_mode(device):
    a, b, _ = leaves(device)
    with torch.inference_mode():
        fastmmd.mmd2(a, b, sigmas=1.2345)
    value = fastmmd.mmd2(a, b, sigmas=1.2345)
    first = torch.autograd.grad(3 * value, a, retain_graph=True)[0]
    torch.testing.assert_close(first, 3 * torch.autograd.grad(value, a)[0])


def test_opcheck(backend, device):
    a, b, y = (rows.detach()[None].requires_grad_() for rows in leaves(device, torch.float64))
    rates, dense = a.new_tensor([[0.5, 0.1]]), torch.randn_like(a @ b.mT).requires_grad_()
    task, ops = Task(kernels.Gaussian(1)._profile(), Options(backend)), torch.ops.fastmmd
    summed = task._replace(blocks="all", weights="Dense", grad_a=True, grad_b=True)
    sides = task._replace(blocks="own", y_profile=task.profile, grad_a=True, grad_b=True)
    for op, settings, tensors in (
        (ops.pair_sum, summed, (a, b, rates, dense, dense, dense, None, None, None)),
        (ops.multiply, task, (dense, a)),
        (ops.matrix, task, (a, b, rates, None)),
        (ops.dependence, sides, (a, y, rates, rates)),
        (ops.product, task, (a, b, rates, y, *[None] * 5)),
        (ops.solve, task, ((dense @ dense.mT).detach().requires_grad_(), y, rates[:, :1])),
    ):
        arguments = *tensors, *primitive.settings_of(settings)
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)
@pytest.mark.parametrize("name", EVERY)
def test_full_graph(name, backend, device):
    torch.compiler.reset()
    inputs, compiler = leaves(device), "inductor" if name == "cmmd" else "aot_eager"
    compiled = torch.compile(EVERY[name], fullgraph=True, backend=compiler)
    for without in [[]] if backend == "triton" else [[], ["cpu"]]:  # One graph serves both routes.
        with plans.steered(without):
            found, expected = (outcome(loss, inputs, backend=backend) for loss in (compiled, EVERY[name]))
        torch.testing.assert_close(found, expected)


def test_a_compiled_module_takes_new_sizes(device):
    torch.compiler.reset()
    loss = torch.compile(fastmmd.MMDLoss(unbiased=True), fullgraph=True, backend="aot_eager")
    for rows in (4, 6, 9):
        a, b, _ = leaves(device, rows=rows)
        torch.testing.assert_close(loss(a, b), fastmmd.mmd2(a, b, unbiased=True))


@pytest.mark.parametrize("shape", [(64, 300), (420, 20)])
def test_the_same_input_gives_the_same_bits(shape, backend, device):
    inputs = leaves(device, torch.float32, *shape)
    first, second = (outcome(LOSSES["mmd2"], inputs, backend=backend) for _ in range(2))
    assert all(map(torch.equal, first, second))


class NoCopiesFromHost(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in (torch.ops.aten.lift_fresh, torch.ops.aten._linalg_check_errors)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", EVERY)
def test_nothing_around_the_ops_reads_a_value(name):
    """Meta tensors have no values, so anything that would synchronise on CUDA raises here."""
    inputs = leaves("meta")
    with NoCopiesFromHost():
        assert outcome(EVERY[name], inputs)[1].shape == (5, 3)


def test_the_torch_backend_reads_no_value_off_the_cpu():
    a, rates = torch.empty(2, 1600, 9, device="meta"), torch.empty(2, 3, dtype=torch.float64, device="meta")
    task = Task(kernels.Gaussian(1)._profile(), Options("torch"), blocks="all", grad_a=True, grad_b=True)
    with NoCopiesFromHost():
        assert plans.run("pair_sum", task, (a, a, rates))[1].shape == a.shape
        assert plans.run("solve", task, ((a @ a.mT).double(), None, (0.01,)))[0].shape == (2, 1600, 1600)


@needs_cuda
@pytest.mark.parametrize("shape", [(64, 3072), (300, 32), (600, 3), (600, 256)])
@pytest.mark.parametrize("name", ["mmd2", "cmmd", "labels", "rke"])
def test_cuda_graphs_capture_value_and_gradient(name, shape, backend):
    from fastmmd_train._step import capture, on_side_stream

    inputs, results = leaves("cuda", torch.float32, *shape), []

    def work():
        results[:] = outcome(LOSSES[name], inputs, backend=backend)

    for _ in range(2):
        on_side_stream(work)
    replay = capture(work)
    inputs[0].data.normal_()
    replay()
    torch.testing.assert_close(tuple(results), outcome(LOSSES[name], inputs, backend=backend))
