"""The permutation driver, and the three tests that it runs."""
