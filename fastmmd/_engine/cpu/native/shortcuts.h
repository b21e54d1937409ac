// Losses that need no sweep over the pairs. Each returns false if the loss is not of its kind.
#pragma once

#include "mixture.h"
#include "moments.h"

inline bool shares_dense_weights(const PairSumCall& call) {
    const Weights* weights = call.weights;
    return weights[AA].dense && weights[AA].dense == weights[BB].dense && weights[AA].dense == weights[AB].dense &&
           call.scales[BB] && call.self_pairs[1];
}

inline bool is_linear(const Profile& profile) {
    return !profile.radial && profile.exponent == 1 && !profile.offset && !profile.order && !profile.squared;
}

// CMMD in O(nD) when W is diagonal to within rounding, as it is for well-separated conditions.
inline bool paired_rows(Team& team, const PairSumCall& call, Index problem) {
    const Sets& sets = call.sets;
    if (!shares_dense_weights(call) || !sets.profile.bounded || sets.float64 || sets.draws > 1 || sets.rule != GIVEN)
        return false;
    const Index n = sets.rows[0], features = sets.features;
    Scratch scratch;
    double *diagonal = scratch.take<double>(n), kept = 0, dropped = 0;
    call.weights[AB].with_dense(problem, [&](auto weights) {
        for (Index i = 0; i < n; ++i) kept += std::abs(diagonal[i] = weights(i, i));
        for (Index i = 0; i < n && dropped <= tolerances.diagonal_mass * kept; ++i)
            for (Index j = 0; j < n; ++j) dropped += i == j ? 0 : std::abs(weights(i, j));
    });
    if (!(dropped <= tolerances.diagonal_mass * kept)) return false;

    const float *a = (const float*)sets.set(0, problem), *b = (const float*)sets.set(1, problem);
    const double* rates = sets.rates.of(problem);
    const Mixture<double> mixture(sets.profile, rates, sets.bandwidths);
    double *t = scratch.zeros<double>(n + 64), *values = scratch.take<double>(n + 64), *factors = scratch.take<double>(n + 64);
    const Index step = ceil_div(8192, features);
    team.for_ranges(n, step, [&](Index start, Index stop) {
        for (Index i = start; i < stop; ++i) {
            Vector<double> sum = {};
            for (Index k = i * features, end = k + features; k < end; k += LANES<double>) {
                const Vector<double> difference = load<double>(b + k, end - k) - load<double>(a + k, end - k);
                sum += difference * difference;
            }
            t[i] = sum_lanes<double>(sum);
        }
    });
    mixture(t, n, values, factors);
    double total = 0, squares = 0, strongest = 0;
    for (Index i = 0; i < n; ++i) {
        total += 2 * diagonal[i] * (sets.bandwidths - values[i]) + 0 * t[i];
        factors[i] *= -4 * diagonal[i];
        squares += factors[i] * factors[i] * t[i];
    }
    // No pair adds more than its weight times this, which bounds the gradient that is dropped.
    for (Index index = 0; index < sets.bandwidths; ++index)
        strongest += 4 * std::sqrt(rates[index]) * (1 + std::abs(sets.profile.exponent));
    const bool learns = call.gradients[0] || call.gradients[1];
    const double largest = *std::max_element(t, t + n);
    if (!std::isfinite(total) || largest < tolerances.least_size || largest > tolerances.most_size ||
        (learns && dropped * strongest > tolerances.diagonal_gradient * std::sqrt(squares)))
        return false;
    call.set_total(problem, total);
    for (int side : {0, 1})
        if (float* gradient = (float*)call.gradients[side])
            team.for_ranges(n, step, [&](Index start, Index stop) {
                for (Index i = start; i < stop; ++i) {
                    const float factor = side ? factors[i] : -factors[i];
                    for (Index k = i * features; k < (i + 1) * features; ++k)
                        gradient[problem * n * features + k] = factor * (b[k] - a[k]);
                }
            });
    return true;
}

// With the linear kernel, MMD² depends on the sums of the rows and of their squares alone.
template <class T>
bool linear_mmd(Team& team, const PairSumCall& call, Index problem) {
    const Sets& sets = call.sets;
    if (!is_linear(sets.profile) || call.weights[AB].dense || call.weights[AB].left || !call.scales[BB] || call.weight_sum != 0)
        return false;
    const Index features = sets.features;
    const double rate = *sets.rates.of(problem), left_out[] = {1. * !call.self_pairs[0], 1. * !call.self_pairs[1]};
    Scratch scratch;
    // The weights sum to zero, so the origin does not matter.
    const Moments moments[] = {moments_of(team, scratch, sets, 0, problem), moments_of(team, scratch, sets, 1, problem)};
    const T* origin = (const T*)sets.set(0, problem);
    double total = 0;
    for (Index k = 0; k < features; ++k) {
        total += call.scales[AB] * moments[0].sums[k] * moments[1].sums[k];
        for (int side : {0, 1})
            total += call.scales[side] * (moments[side].sums[k] * moments[side].sums[k] - left_out[side] * moments[side].squares[k]);
    }
    call.set_total(problem, rate * total + 0 * total);
    for (int side : {0, 1}) {
        if (!call.gradients[side]) continue;
        T *gradient = (T*)(call.gradients[side] + sets.offset(side, problem)), *shared = scratch.take<T>(features);
        const T *rows = (const T*)sets.set(side, problem), own = 2 * rate * call.scales[side] * left_out[side];
        const Index stride = sets.row_bytes(side) / sizeof(T);
        for (Index k = 0; k < features; ++k)
            shared[k] = rate * (2 * call.scales[side] * moments[side].sums[k] + call.scales[AB] * moments[1 - side].sums[k]);
        team.for_ranges(sets.rows[side], ceil_div(32768, features), [&](Index start, Index stop) {
            for (Index at = start * stride; at < stop * stride; at += stride)
                for (Index k = 0; k < features; k += LANES<T>) {
                    Vector<T> step = load<T>(shared + k, features - k);
                    if (own) step -= own * (load<T>(rows + at + k, features - k) - load<T>(origin + k, features - k));
                    store<T>(gradient + at + k, step, features - k);
                }
        });
    }
    return true;
}

// With the linear kernel and shared weights, CMMD² is tr(Dᵀ W D) for the differences D of paired rows.
template <class T>
bool linear_cmmd(Team& team, const PairSumCall& call, Index problem) {
    const Sets& sets = call.sets;
    if (!is_linear(sets.profile) || !shares_dense_weights(call)) return false;
    const Index n = sets.rows[0], features = sets.features, draws = sets.draws, size = n * features;
    const T *a = (const T*)sets.set(0, problem), *b = (const T*)sets.set(1, problem);
    Scratch scratch;
    const Index stride = round_up(n, 16) + 16;
    const Matrix<T> weights{scratch.take<T>(n * stride), stride};
    std::atomic<bool> symmetric{true};
    call.weights[AB].with_dense(problem, [&](auto given) {
        team.for_ranges(n, 64, [&](Index start, Index stop) {
            copy_matrix(given.from(start, 0), stop - start, n, weights.from(start, 0));
            if (call.symmetric_weights) return;
            Scratch own;
            const Matrix<T> mirror{own.take<T>(64 * stride), stride};
            copy_matrix(given.transposed().from(start, 0), stop - start, n, mirror);
            for (Index i = start; i < stop; ++i)
                if (std::memcmp(&weights(i, 0), &mirror(i - start, 0), n * sizeof(T))) symmetric = false;
        });
    });
    if (!symmetric) return false;
    T *differences = scratch.take<T>(draws * size), *products = scratch.take<T>(draws * size);
    for (Index draw = 0, at = 0; draw < draws; ++draw, at += size) {
        team.for_ranges(size, 16384, [&](Index start, Index stop) {
            for (Index k = start; k < stop; ++k) differences[at + k] = b[at + k] - a[k];
        });
        multiply<T>(team, weights, {differences + at, features}, n, features, n, {products + at, features});
    }
    const double scale = *sets.rates.of(problem) / (draws == 1 ? 1 : draws * (draws - 1));
    std::vector<double> shares(ceil_div(size, 16384));
    team.for_ranges(size, 16384, [&](Index start, Index stop) {
        Vector<double> total = {};
        for (Index k = start; k < stop; k += LANES<double>) {
            Vector<double> every = {}, factors = {};
            for (Index at = k; at < draws * size; at += size) every += load<double>(products + at, stop - k);
            for (Index at = k; at < draws * size; at += size) {
                const Vector<double> others = scale * (draws == 1 ? every : every - load<double>(products + at, stop - k));
                total += others * load<double>(differences + at, stop - k), factors -= 2 * others;
                if (call.gradients[1]) store<double>((T*)call.gradients[1] + problem * draws * size + at, 2 * others, stop - k);
            }
            if (call.gradients[0]) store<double>((T*)call.gradients[0] + problem * size + k, factors, stop - k);
        }
        shares[start / 16384] = sum_lanes<double>(total);
    });
    double total = 0;
    for (double share : shares) total += share;
    call.set_total(problem, total);
    return std::isfinite(total);
}

inline bool take_shortcut(Team& team, const PairSumCall& call, Index problem) {
    if (call.mix || call.per_bandwidth) return false;
    if (call.sets.float64) return linear_mmd<double>(team, call, problem) || linear_cmmd<double>(team, call, problem);
    return paired_rows(team, call, problem) || linear_mmd<float>(team, call, problem) || linear_cmmd<float>(team, call, problem);
}
