"""Every threshold that keeps float32 within the accuracy bounds, with its reason."""

# ‖a‖² + ‖b‖² − 2ab errs by rounding times the norms, so a pair under this share of them is taken directly.
NEAR_PAIR, NEAR_PAIR_FLOAT64 = 0.05, 1e-4
# Tensor cores round their sums toward zero, so they need more headroom.
NEAR_PAIR_TENSOR_CORES = 0.1
# A smooth kernel barely changes while rate · d² is under this, so it does not notice such a pair's rounding.
HARMLESS = 0.25

# Rows closer together than this share of their squared distance from the centre form a cluster.
CLUSTER = 0.2
# A row leaves the centre for another anchor only if that cuts its squared distance to this share.
NEARER = 0.25

# Squared lengths and rates outside this range could overflow or vanish in float32.
LEAST_SIZE, MOST_SIZE = 1e-20, 1e20

# The bounds of docs/accuracy.md. A result whose estimated error passes them is formed again in float64.
GRADIENT_BOUND, VALUE_RELATIVE, VALUE_ABSOLUTE = 1e-4, 3e-5, 3e-7
# A float32 gradient's error over the root sum of squares of its terms.
TERM_ERROR = 1e-6
# The relative error of one value of the kernel. It averages out over different pairs, but not equal ones.
VALUE_ERROR = 5e-7
# Rows round alike within this share of the typical squared norm; for a dot product, of their own norms.
ALIKE, ALIKE_DOT = 1e-10, 2e-6
# A kernel whose mean value is over this share of k(0) is so flat that its values round alike.
FLAT_SHARE = 0.999
# Where centring leaves less than this share of a gram matrix's square, HSIC is mostly rounding.
CENTRED_SHARE = 1e-5

# W counts as diagonal if the rest is this share of its mass, and could add this share to the gradient.
DIAGONAL_MASS, DIAGONAL_GRADIENT = 1e-8, 1e-5

# While a bound on the condition number is under this, a solve may refine a float32 factor, or take W as
# A − λA² in float64.
MOST_CONDITION = 2e4
# K needs no factor if the rest is this share of its diagonal: refining takes it in, or float64 loses it.
NEARLY_DIAGONAL, DIAGONAL_FLOAT64 = 1e-4, 1e-17
# Past this CKA, the two centred grams in the gradient's weights nearly cancel.
MOST_ALIGNMENT = 0.999
