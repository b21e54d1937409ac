"""The quick form of `python -m bench.differential`."""

import pytest
import torch

from bench.differential import FUNCTIONS, trial


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_drawn_problems_match_the_reference(name, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("its problems are drawn on the CPU")
    for turn in range(1 if backend == "triton" else 5):
        drawn, share = trial(FUNCTIONS.index(name) + turn * len(FUNCTIONS), backend, most_rows=150)
        assert share <= 1, drawn
