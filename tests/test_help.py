"""Every public name documents its arguments, and has an example that runs."""

import doctest
import importlib
import inspect
import io
import re
import sys

import numpy as np
import pytest
import torch

import fastmmd
import fastmmd_train

MODULES = [
    "fastmmd",
    *(f"fastmmd.{name}" for name in ("kernels", "distributed", "metrics", "features", "data")),
    "fastmmd_train",
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
    if callable(getattr(module, name)) and name not in ("Kernel", "ModelUnavailable")
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fastmmd_train.train(
        fastmmd_train.Config(
            "digits", out=tmp_path_factory.mktemp("help") / "run", preset="tiny", steps=5, vae_steps=5
        )
    )


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", PUBLIC)
def test_help_names_every_argument_and_its_example_runs(name, request, tmp_path, monkeypatch):
    text = inspect.getdoc(PUBLIC[name])
    names = {"torch": torch, "np": np, "fastmmd": fastmmd, "fastmmd_train": fastmmd_train}
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"^    ([\w*, ]+):", text, re.MULTILINE))))
    public = {each for each in inspect.signature(PUBLIC[name]).parameters if not each.startswith("_")}
    assert public <= documented or name.endswith("Config")
    assert "Returns:" in text or inspect.isclass(PUBLIC[name])
    if "distributed" in name:
        request.getfixturevalue("one_rank")
    if "(run" in text:
        names["run"] = request.getfixturevalue("run")
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    )
    assert attempted and not failed


@pytest.mark.parametrize("package", ["fastmmd", "fastmmd_train"])
def test_help_prints_to_a_windows_pipe(package, monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        importlib.import_module(f"{package}.__main__").main(
            ["test" if package == "fastmmd" else "digits", "--help"]
        )
    print("λ → 日", flush=True)
    assert pipe.buffer.getvalue().startswith(b"usage:") and rb"lambda -> \u65e5" in pipe.buffer.getvalue()
