import contextlib
import dataclasses
import gc
import importlib.util
import json
import os
import socket
import tempfile
from types import SimpleNamespace

import processes
import pytest
import torch

from fastmmd.__main__ import main
from fastmmd._engine import plans
from fastmmd._engine.recorder import recording

NO_PARAMETERS = SimpleNamespace(params={})
CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
os.environ["FASTMMD_CACHE"] = os.path.join(tempfile.gettempdir(), "fastmmd-tests-use-no-saved-tuning")
os.environ.pop("FASTMMD_AVOID", None)
os.environ["HF_HUB_OFFLINE"] = "1"
# Workers share the cores, and bit-identical results need one thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Inductor would spend longer on probing the compiler and precompiling headers than on its one graph here.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
processes.keep_freed_memory()


@pytest.fixture(scope="session", autouse=True)
def kernels_on_numpy():
    """Without a GPU, quick_triton.py runs the kernels. Gives the launcher's own way to run them."""
    if CUDA or not importlib.util.find_spec("triton"):
        return None
    import quick_triton

    from fastmmd._engine.triton import program

    real, program.interpret = program.interpret, quick_triton.run
    return real


@pytest.fixture
def interpreter(kernels_on_numpy, monkeypatch):
    """Triton's own interpreter, which here patches the language once a launch and not at every call."""
    if kernels_on_numpy is None:
        pytest.skip("the kernels are not interpreted here")
    monkeypatch.setattr("fastmmd._engine.triton.program.interpret", kernels_on_numpy)
    from triton.runtime import interpreter

    # It also tests each integer operation for overflow, and outside its debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch, patched_modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__name__.endswith("_kernel"):
            patched_modules.clear()
        elif function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


@pytest.fixture
def device():
    return "cuda" if CUDA else "cpu"


@pytest.fixture(params=["torch", "triton", *([] if CUDA else ["torch-ops-only"])])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    elif request.param == "torch-ops-only":
        request.getfixturevalue("no_loops")
        return "torch"
    return request.param


@pytest.fixture
def steer():
    """Plans without some routes, or for another device, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(plans.steered(**changes))


@pytest.fixture
def no_loops(steer):
    steer(without=["cpu"])


@pytest.fixture
def events():
    """The routes and Triton launches of the test, and the turns that the C++ loops take."""
    with recording() as recorded:
        yield recorded


def pytest_collection_modifyitems(items):
    gc.freeze()  # Each collection would walk through all that the tests import.
    for item in items:
        if (
            "device" in item.fixturenames
            and getattr(item, "callspec", NO_PARAMETERS).params.get("backend") != "torch"
        ):
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTMMD_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    plans.forget()  # A test may change what they are made from.
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", "::1"), f"a test reached for {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fresh float buffers hold NaN, so an element that a kernel fails to write shows."""

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.is_meta else tensor

        return wrapper

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """A folder with a random DINOv2 of one small layer."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("dinov2")
    config = transformers.Dinov2Config(
        hidden_size=12, num_hidden_layers=1, num_attention_heads=1, patch_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tiny_resnet(tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "resnet", safe_serialization=True
    )
    return str(tmp_path / "resnet")


@pytest.fixture
def stand_in_inception(monkeypatch):
    """Replaces torch-fidelity's network, whose weights are a download, and checks what it is fed."""
    utils = pytest.importorskip("torch_fidelity.utils")

    class StandIn(torch.nn.Module):
        def __init__(self, name, layers, **options):
            super().__init__()
            assert name == "inception-v3-compat"
            self.layers = layers

        def forward(self, images):
            assert images.dtype == torch.uint8 and images.shape[1] == 3
            pooled = torch.nn.functional.adaptive_avg_pool2d(images / 64, 2).flatten(1)
            widths = {"2048": 2048, "logits_unbiased": 1008}
            return tuple(torch.nn.functional.pad(pooled, (0, widths[name] - 12)) for name in self.layers)

    monkeypatch.setattr(utils, "create_feature_extractor", StandIn)


@pytest.fixture
def command(capsys):
    """Runs `python -m fastmmd` on the CPU, and gives its output, parsed if it is JSON."""

    def run(*arguments):
        main([*map(str, arguments), "--device", "cpu"])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run
