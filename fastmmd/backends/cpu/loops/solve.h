// The ridge solve of one small system, in float64.
#pragma once

#include "vectors.h"

// A matrix read along any two directions, so that one elimination serves forward and backward.
struct View {
    double* data;
    Index down, across;
    double& operator()(Index i, Index j) const { return data[i * down + j * across]; }
};

// Rows `row` onward of x lose Σ_k factors(i, k) · x_k for k from `first` to `last`, and are then scaled.
template <Index ROWS>
INLINE inline void eliminate(View x, View factors, Index row, Index first, Index last, Index start, Index stop,
                             double scale) {
    constexpr Index STEP = LANES<double>;
    auto update = [&](auto parts, Index at) INLINE {
        Vector<double> sums[ROWS][parts];
        for (Index i = 0; i < ROWS; ++i)
            for (Index p = 0; p < parts; ++p) sums[i][p] = load<double>(&x(row + i, at + p * STEP));
        for (Index k = first; k < last; ++k)
            for (Index p = 0; p < parts; ++p) {
                const Vector<double> other = load<double>(&x(k, at + p * STEP));
                for (Index i = 0; i < ROWS; ++i) sums[i][p] -= factors(row + i, k) * other;
            }
        for (Index i = 0; i < ROWS; ++i)
            for (Index p = 0; p < parts; ++p) store<double>(&x(row + i, at + p * STEP), sums[i][p] * scale);
    };
    Index at = start;
    for (; at + 2 * STEP <= stop; at += 2 * STEP) update(std::integral_constant<Index, 2>(), at);
    if (at < stop) update(std::integral_constant<Index, 1>(), at);
}

// Calls finish(i, first) for each row, once it has lost all rows before `first`, the start of its group.
template <class Finish>
INLINE inline void sweep_rows(View x, View factors, Index n, Index stop, bool triangular, Finish finish) {
    constexpr Index GROUP = 4;
    for (Index row = 0; row < n; row += GROUP) {
        const bool whole = row + GROUP <= n;
        if (whole)
            eliminate<GROUP>(x, factors, row, 0, row, triangular ? row / LANES<double> * LANES<double> : 0, stop, 1);
        for (Index i = row; i < std::min(row + GROUP, n); ++i) finish(i, whole ? row : 0);
    }
}

// Writes A · rhs for A = (K + ridge · I)⁻¹, or A K A if `rhs` is null; NaN if the factorisation fails.
inline void ridge_solve(const double* gram, Index n, double ridge, const double* rhs, Index width, double* out) {
    FlushSubnormals flush;
    // Rows are padded to whole vectors.
    auto padded = [](Index count) { return (count + LANES<double> - 1) / LANES<double> * LANES<double>; };
    const Index side = padded(n), stride = padded(width);
    std::vector<double> factor(n * side), solution(n * stride);
    const View upper{factor.data(), side, 1}, lower{factor.data(), 1, side}, x{solution.data(), stride, 1};
    for (Index i = 0; i < n; ++i) {
        std::copy_n(gram + i * n + i, n - i, &upper(i, i));
        std::copy_n((rhs ? rhs : gram) + i * width, width, &x(i, 0));
        upper(i, i) += ridge;
    }

    bool failed = false;
    sweep_rows(upper, lower, n, side, true, [&](Index i, Index first) {  // Cholesky: K + ridge · I = UᵀU
        const Index start = i / LANES<double> * LANES<double>;
        eliminate<1>(upper, lower, i, first, i, start, side, 1);
        failed |= !(upper(i, i) > 0);
        const double pivot = std::sqrt(upper(i, i));
        for (Index j = start; j < n; ++j) upper(i, j) /= pivot;
    });
    if (failed) return void(std::fill_n(out, n * width, NAN));

    auto substitute = [&](View rows, View factors) {
        sweep_rows(rows, factors, n, stride, false, [&](Index i, Index first) {
            eliminate<1>(rows, factors, i, first, i, 0, stride, 1 / factors(i, i));
        });
    };
    for (int pass = 0; pass < (rhs ? 1 : 2); ++pass) {
        for (Index i = 0; pass && i < n; ++i)
            for (Index j = 0; j < i; ++j) std::swap(x(i, j), x(j, i));
        substitute(x, lower);
        substitute({&x(n - 1, 0), -stride, 1}, {&upper(n - 1, n - 1), -side, -1});
    }
    for (Index i = 0; i < n; ++i) std::copy_n(&x(i, 0), width, out + i * width);
}
