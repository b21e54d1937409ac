"""Every threshold that keeps float32 within the accuracy bounds, with its reason."""

import torch

# ‖a‖² + ‖b‖² − 2ab errs by rounding times the norms, so a pair under this share of them is taken directly.
NEAR = {torch.float32: 0.05, torch.float64: 1e-4}
# Tensor cores round their sums toward zero, by up to 4e-6 of the product at this length.
NEAR_HALVES, MOST_HALVES_FEATURES = 0.1, 4096
# A smooth kernel barely changes while rate · d² is under this, so such a pair is as good as one that far
# apart.
HARMLESS = 0.25

# Rows closer together than this share of their squared distance from the mean form a cluster.
CLUSTER = 0.2
# Under this share of clustered pairs, repairing them costs less than more anchors do.
CROWDED = 1 / 200
# A row leaves the mean for another anchor only if that cuts its squared distance to this share.
NEARER = 0.25

# Fewer pairs do not average their rounding errors away; below this work, float64 costs nothing either.
LEAST_FLOAT32_ROWS, LEAST_FLOAT32_WORK = 32, 1 << 19
# Shorter dot products have tails so heavy that the largest entries' rounding shows beside the mean entry.
LEAST_DOT_FEATURES = 8
# Squared lengths and rates outside this range could overflow or vanish in float32.
FLOAT32_RANGE = (1e-20, 1e20)

# A gradient is formed again in float64 when its estimated error passes this share of it.
GRADIENT_BOUND = 1e-4
# The error of a float32 gradient, over the root sum of squares of its terms, and over its running total.
TERM_ERROR, RUNNING_ERROR = 4e-7, 1.5e-7
# The first of those in the few-rows loop, which adds all terms of a row in one run.
FEW_ROWS_TERM_ERROR = 8e-7

# Rounding averages out over different pairs, but not where rows repeat or the kernel is flat over a set.
PROBE_ROWS = 32  # Rows repeat if, among this many, each is alike to one other on average.
ALIKE, ALIKE_PER_WIDTH = 1e-8, 2e-6  # rate · d² under which rows round alike; further widths add errors
FLAT_PER_WIDTH = 5e-3  # rate · d², for each width after the first, under which a whole set does
CANCELLED = 1 / 150  # share of its terms under which a value has no room for errors that add up

# W counts as diagonal if the rest is this share of its mass, and could add this share to the gradient.
DIAGONAL_MASS, DIAGONAL_GRADIENT = 1e-8, 1e-5


def averages_out(n: int, m: int, features: int) -> bool:
    """Whether a problem is large enough for float32 arithmetic."""
    rows = max(n, m)
    return rows >= LEAST_FLOAT32_ROWS and rows * rows * (features + 32) > LEAST_FLOAT32_WORK
