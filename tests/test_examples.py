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


def test_the_ensemble_is_skilful_and_calibrated(capsys):
    unchanged, ensemble, coverage = map(
        float, re.findall(r"\d\.\d+", output_of("ensemble_forecaster", capsys))
    )
    assert ensemble < unchanged / 4 and 0.8 < coverage < 0.95


def test_class_aware_losses_see_swapped_classes_that_mmd_cannot(capsys):
    aligned, swapped = np.loadtxt(output_of("lmmd_and_jmmd", capsys).splitlines()[1:], usecols=(1, 2, 3))
    assert aligned.max() < 0.03 and swapped[0] < 0.03 and swapped[1:].min() > 0.3


def test_the_penalty_brings_codes_to_the_prior(capsys):
    without, penalised = map(float, re.findall(r"-?\d\.\d+", output_of("wasserstein_autoencoder", capsys)))
    assert penalised < without / 10


def test_layers_are_most_like_their_neighbours(capsys):
    similarity = np.loadtxt(output_of("layer_similarity", capsys).splitlines())
    assert (similarity.diagonal() == 1).all() and (np.diff(similarity[0]) < 0).all()


def test_a_learned_kernel_finds_what_the_plain_one_misses(capsys):
    plain, learned = map(float, re.findall(r"\d\.\d+", output_of("deep_kernel_test", capsys)))
    assert learned <= 0.01 and plain > 0.05


def test_chosen_rows_represent_better_than_random_ones(capsys):
    random, chosen = map(float, re.findall(r"\d\.\d+", output_of("representative_rows", capsys)))
    assert chosen < 0.7 * random


def test_reweighting_corrects_a_mean(capsys):
    sample, weighted, target = map(float, re.findall(r"-?\d\.\d+", output_of("reweighting", capsys)))
    assert abs(weighted - target) < 0.1 < abs(sample - target) / 10
