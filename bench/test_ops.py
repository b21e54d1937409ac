"""The op benchmarks under pytest-benchmark: `pytest bench/test_ops.py -k "cmmd and 64"`."""

from typing import Any

import pytest
import torch

from .case import Case
from .cases import Catalogue
from .measure import now

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CASES = [case for case in Catalogue(DEVICE).full() if case.textbook and not case.graphed]


@pytest.mark.parametrize("contender", ["fastmmd", "eager", "torch.compile"])
@pytest.mark.parametrize("case", CASES, ids=[case.name.replace("×", "x") for case in CASES])
def test_op(benchmark: Any, case: Case, contender: str) -> None:
    function = case.contenders(compiled=contender == "torch.compile")[0][contender]
    inputs = case.inputs(0)

    def work() -> tuple[Any, ...]:
        outputs = case.call(function, inputs)
        now(DEVICE)
        return outputs

    work()
    benchmark.group = case.name
    assert all(output.isfinite().all() for output in benchmark(work))
