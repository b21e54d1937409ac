// The ridge solve of one small system, from its conditions to the result, in float64.
#pragma once

#include <cmath>
#include <vector>

#include "distances.h"
#include "mixture.h"

// row ← (row − Σ_j factors[j · step] · others[j]) / pivot, where `others` are `count` rows `stride` apart.
inline void eliminate(double* row, Index width, const double* others, Index stride, const double* factors,
                      Index step, Index count, double pivot) {
    constexpr Index PARTS = 8, STEP = LANES<double>;
    auto update = [&](auto parts, Index at) __attribute__((always_inline)) {
        Vector<double> sums[parts];
        for (Index k = 0; k < parts; ++k) sums[k] = load<double>(row + at + k * STEP);
        for (Index j = 0; j < count; ++j)
            for (Index k = 0; k < parts; ++k)
                sums[k] -= factors[j * step] * load<double>(others + j * stride + at + k * STEP);
        for (Index k = 0; k < parts; ++k) store<double>(row + at + k * STEP, sums[k] / pivot);
    };
    Index at = 0;
    for (; at + PARTS * STEP <= width; at += PARTS * STEP) update(std::integral_constant<Index, PARTS>(), at);
    for (; at < width; at += STEP) update(std::integral_constant<Index, 1>(), at);
}

// Writes A · rhs for A = (K + ridge · I)⁻¹, or A K A if `rhs` is null; NaN if the factorisation fails.
inline void ridge_solve(Rows<double> y, Mixture mixture, double ridge, const double* rhs, Index width, double* out) {
    // Rows are padded to whole vectors.
    auto padded = [](Index count) { return (count + LANES<double> - 1) / LANES<double> * LANES<double>; };
    const Index n = y.count, side = padded(n), stride = padded(width);
    std::vector<double> upper(n * side), solution(n * stride);
#pragma omp parallel num_threads(1)  // The caller's team is busy with other systems.
    add_distances<double>(y, y, true, upper.data(), side);
    for (Index i = 0; i < n; ++i) {
        double* row = &upper[i * side];
        apply_kernel(mixture, row + i, n - i);
        for (Index j = i; j < n; ++j) {
            if (row[j] < 1e-40) row[j] = 0;  // products of smaller entries turn subnormal, which is slow
            if (!rhs) solution[i * stride + j] = solution[j * stride + i] = row[j];
        }
        if (rhs) std::copy_n(rhs + i * width, width, &solution[i * stride]);
        row[i] += ridge;
    }

    // Cholesky: K + ridge · I = UᵀU.
    for (Index i = 0; i < n; ++i) {
        double* row = &upper[i * side];
        const Index start = i / LANES<double> * LANES<double>;
        eliminate(row + start, side - start, &upper[start], side, &upper[i], side, i, 1);
        if (!(row[i] > 0)) return void(std::fill_n(out, n * width, NAN));
        const double pivot = std::sqrt(row[i]);
        for (Index j = start; j < n; ++j) row[j] = j < i ? 0 : row[j] / pivot;
    }
    auto solve = [&] {
        double* x = solution.data();
        for (Index i = 0; i < n; ++i)
            eliminate(x + i * stride, stride, x, stride, &upper[i], side, i, upper[i * side + i]);
        for (Index i = n - 1; i >= 0; --i) {
            const double* diagonal = &upper[i * side + i];
            eliminate(x + i * stride, stride, x + (i + 1) * stride, stride, diagonal + 1, 1, n - 1 - i, *diagonal);
        }
    };
    solve();
    if (!rhs) {
        for (Index i = 0; i < n; ++i)
            for (Index j = 0; j < i; ++j) std::swap(solution[i * stride + j], solution[j * stride + i]);
        solve();
    }
    for (Index i = 0; i < n; ++i) std::copy_n(&solution[i * stride], width, out + i * width);
}
