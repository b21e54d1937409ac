"""Scores of a set of samples: estimates with error bars, fidelity, diversity, and the scorecard."""
