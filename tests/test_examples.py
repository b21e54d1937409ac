import re
import runpy

import numpy as np
from processes import ROOT


def output_of(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def test_domain_adaptation_helps(capsys):
    without, adapted = map(float, re.findall(r"\d\.\d+", output_of("domain_adaptation", capsys)))
    assert adapted > max(0.85, without + 0.1)


def test_the_drift_check_flags_only_the_shifts(capsys):
    assert re.findall(r": (.*drift)", output_of("drift_check", capsys)) == ["no drift", "drift", "drift"]


def test_the_conditional_generator_learns_mean_and_spread(capsys):
    _, mean, true_mean, spread, true_spread = np.loadtxt(
        output_of("conditional_generator", capsys).splitlines()[1:]
    ).T
    assert np.abs(mean - true_mean).max() < 0.1
    assert np.abs(spread - true_spread).max() < 0.15 and spread[-1] > 2 * spread[0]
