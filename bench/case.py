"""One row of the benchmark: what is computed, on which inputs, and by whom."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    op: str
    rows: int
    features: int
    data: str
    inputs: Callable[[int], tuple[Tensor, ...]]  # by seed; a gradient is taken in the last one
    ours: Function
    textbook: Function | None
    flops: float  # of the products that the problem needs
    gradient: bool = False
    graphed: bool = False
    target: float | None = None  # over the fastest rival, or over `versus`
    versus: str | None = None
    most_ms: float | None = None
    most_megabytes: float | None = None  # of workspace: the peak, less the results
    packages: dict[str, tuple[str, Function]] = field(default_factory=dict)  # name: (module, function)
    formulas: dict[str, Function] = field(default_factory=dict)  # others that suit this case, by name
    left_out: dict[str, str] = field(default_factory=dict)  # rivals that cannot run it, with the reason
    note: str = ""
    batch: tuple[int, int] | None = None  # the number of problems, and the rows of each one's first set
    eager_fits: bool = True  # in memory, with every intermediate matrix kept for the backward pass

    @property
    def name(self) -> str:
        work = "value and gradient" if self.gradient else "value"
        size = f"{self.rows} × {self.features}"
        size = f"{self.batch[0]} problems of {self.batch[1]} against {size}" if self.batch else size
        return f"{self.op}, {size}, {self.data}, {work}" + (", CUDA graph" if self.graphed else "")

    def contenders(self, compiled: bool = True) -> tuple[dict[str, Function], dict[str, str]]:
        """Who runs, and why the other rivals do not."""
        running = {"fastmmd": self.ours}
        absent = dict(self.left_out)
        if not self.eager_fits:
            absent["eager"] = "its matrices would not fit in memory"
        if compiled:
            torch.compiler.reset()
        others = {f"{name}, ": formula for name, formula in self.formulas.items()}
        for prefix, formula in ({"": self.textbook} | others).items():
            if formula is not None:
                if f"{prefix}eager" not in absent:
                    running[f"{prefix}eager"] = formula
                if compiled:
                    running[f"{prefix}torch.compile"] = torch.compile(formula, dynamic=False)
        for name, (module, function) in self.packages.items():
            if importlib.util.find_spec(module):
                running[name] = function
            else:
                absent[name] = "not installed"
        return running, absent

    def call(self, function: Function, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
        if not self.gradient:
            return (function(*inputs),)
        leaf = inputs[-1].detach().requires_grad_()
        value = function(*inputs[:-1], leaf)
        return value.detach(), *torch.autograd.grad(value, leaf, torch.ones_like(value))
