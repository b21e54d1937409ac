// φ(u) and φ′(u) of each formula in kernels.py. They may use r = √u, e = exp(−r), p and the offset c.
#define FORMULAS(LINE)                                                                         \
    LINE(squared_distance, u, 1 + 0 * u)                                                       \
    LINE(gaussian, exp2_flushed<T>(u * T(-LOG2_E)), -value)                                    \
    LINE(laplace, e, u == 0 ? 0 : -e / (2 * r))                                                \
    LINE(matern32, (1 + r) * e, -e / 2)                                                        \
    LINE(matern52, (1 + r + u / 3) * e, -(1 + r) * e / 6)                                      \
    LINE(rational, power<T>(1 + u, p, u - ((1 + u) - 1)), p * value / (1 + u))                 \
    LINE(energy, -power<T>(u, p), p == 1 ? 0 * u - 1 : u == 0 ? 0 : p * value / u)             \
    LINE(polynomial, whole_power<T>(u + c, p), p * whole_power<T>(u + c, p - 1))
