// Losses that need no sweep over the pairs. Each returns false if the loss is not of its kind.
#pragma once

#include "mixture.h"
#include "lanes.h"
#include "moments.h"
#include "rows.h"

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
        for (Index i = 0; i < n && dropped <= tolerances.diagonal_mass * kept; ++i) {
            Vector<double> sum = {};
            for (Index j = 0; j < n; j += LANES<double>)
                sum += lane_numbers<double>() == double(i - j) ? 0 : magnitude<double>(load<double>(&weights(i, j), n - j));
            dropped += sum_lanes<double>(sum);
        }
    });
    if (!(dropped <= tolerances.diagonal_mass * kept)) return false;

    const float *a = (const float*)sets.set(0, problem), *b = (const float*)sets.set(1, problem);
    const double* rates = sets.rates.of(problem);
    const Mixture<double> mixture(sets.profile, rates, sets.bandwidths);
    double *t = scratch.take<double>(n), *terms = scratch.take<double>(n), *factors = scratch.take<double>(n);
    // A few rows at a time, which are still in cache for their gradient. If that is refused, a sweep writes it again.
    constexpr Index ROWS = Mixture<double>::GROUP * LANES<double>;
    team.for_ranges(n, std::min(ROWS, ceil_div(16384, features)), [&](Index start, Index stop) {
        double own[ROWS] = {}, values[ROWS], slopes[ROWS];
        for (Index i = start; i < stop; ++i)
            t[i] = own[i - start] = squared_distance<float>(a + i * features, b + i * features, features);
        mixture(own, stop - start, values, slopes);
        for (Index i = start; i < stop; ++i) {
            terms[i] = 2 * diagonal[i] * (sets.bandwidths - values[i - start]), factors[i] = -4 * diagonal[i] * slopes[i - start];
            for (int side : {0, 1}) {
                float *gradient = (float*)call.gradients[side], factor = side ? factors[i] : -factors[i];
                for (Index k = i * features, end = k + features; gradient && k < end; k += LANES<float>)
                    store<float>(gradient + problem * n * features + k,
                                 factor * (load<float>(b + k, end - k) - load<float>(a + k, end - k)), end - k);
            }
        }
    });
    double total = 0, squares = 0, strongest = 0;
    for (Index i = 0; i < n; ++i) total += terms[i] + 0 * t[i], squares += factors[i] * factors[i] * t[i];
    // No pair adds more than its weight times this, which bounds the gradient that is dropped.
    for (Index index = 0; index < sets.bandwidths; ++index)
        strongest += 4 * std::sqrt(rates[index]) * (1 + std::abs(sets.profile.exponent));
    const bool needs_grad = call.gradients[0] || call.gradients[1];
    const double largest = *std::max_element(t, t + n);
    if (!std::isfinite(total) || largest < tolerances.least_size || largest > tolerances.most_size ||
        (needs_grad && dropped * strongest > tolerances.diagonal_gradient * std::sqrt(squares)))
        return false;
    call.set_total(problem, total);
    return true;
}

// With the linear kernel, MMD² depends on the sums of the rows and of their squares alone.
inline bool is_linear_mmd(const PairSumCall& call) {
    const bool uniform = !call.weights[AB].dense && !call.weights[AB].left;
    return is_linear(call.sets.profile) && uniform && call.scales[BB] && call.weight_sum == 0 && !call.bandwidth_weights;
}

template <class T>
void linear_mmd(Team& team, const PairSumCall& call, Index problem) {
    const Sets& sets = call.sets;
    const Index features = sets.features;
    const double rate = *sets.rates.of(problem), left_out[] = {1. * !call.self_pairs[0], 1. * !call.self_pairs[1]};
    Scratch scratch;
    // The weights sum to zero, so the origin does not matter.
    const Moments moments[] = {moments_of(team, scratch, sets, 0, problem), moments_of(team, scratch, sets, 1, problem)};
    const T* origin = (const T*)sets.set(0, problem);
    T* const shared[] = {scratch.take<T>(features), scratch.take<T>(features)};  // by all rows' gradients
    Vector<double> totals = {};
    for (Index k = 0; k < features; k += LANES<double>)
        for (int side : {0, 1}) {
            const Vector<double> own = load<double>(moments[side].sums + k), other = load<double>(moments[1 - side].sums + k);
            const Vector<double> pull = 2 * call.scales[side] * own + call.scales[AB] * other;
            totals += pull * own / 2 - call.scales[side] * left_out[side] * load<double>(moments[side].squares + k);
            store<double>(shared[side] + k, rate * pull);
        }
    const double total = sum_lanes<double>(totals);
    call.set_total(problem, rate * total + 0 * total);
    for (int side : {0, 1}) {
        if (!call.gradients[side]) continue;
        T* gradient = (T*)(call.gradients[side] + sets.offset(side, problem));
        const T *rows = (const T*)sets.set(side, problem), own = 2 * rate * call.scales[side] * left_out[side];
        const Index stride = sets.row_stride(side);
        team.for_ranges(sets.rows[side], rows_to_a_task(sets.rows[side], features), [=](Index start, Index stop) {
            for (Index at = start * stride; at < stop * stride; at += stride)
                for (Index k = 0; k < features; k += LANES<T>) {
                    Vector<T> step = load<T>(shared[side] + k);
                    if (own) step -= own * (load<T>(rows + at + k, features - k) - load<T>(origin + k, features - k));
                    store<T>(gradient + at + k, step, features - k);
                }
        });
    }
}

inline bool suits_linear_lanes(const Sets& sets) {
    return sets.batch >= 4 && sets.features <= 24 && sets.total_rows() * sets.features <= 4096;
}

// The same for a range of problems with short rows, one in each lane.
template <class T>
void linear_mmd_in_lanes(const PairSumCall& call, Index start, Index stop) {
    const Sets& sets = call.sets;
    const Index n = sets.rows[0], count = sets.total_rows(), features = sets.features;
    Scratch scratch;
    Vector<T>* const z = scratch.zeros<Vector<T>>(count * features + LANES<T>);
    for (; start < stop; start += LANES<T>) {
        const Group<T> group(std::min(LANES<T>, stop - start), [&](Index lane) { return start + lane; });
        for (int side : {0, 1}) group.template gather<T>(sets, side, z + side * n * features);
        const Wide<T> rates = group.first_rates(sets);
        Wide<T> totals;
        for (Index k = 0; k < features; ++k) {
            const Vector<T> origin = z[k];
            auto sum_of = [&](int side) INLINE {
                Wide<T> sum, squares;
                for (Index i = side * n; i < (side ? count : n); ++i) UNROLL for (Index part = 0; part < Wide<T>::PARTS; ++part) {
                        const Vector<double> step = Wide<T>::part_of(z[i * features + k], part) - Wide<T>::part_of(origin, part);
                        sum.parts[part] += step, squares.parts[part] += step * step;
                    }
                const double left_out = call.scales[side] * !call.self_pairs[side];
                UNROLL for (Index part = 0; part < Wide<T>::PARTS; ++part) totals.parts[part] -= left_out * squares.parts[part];
                return sum;
            };
            const Wide<T> sums[] = {sum_of(0), sum_of(1)};
            UNROLL for (int side = 0; side < 2; ++side) {
                Wide<T> shared;
                UNROLL for (Index part = 0; part < Wide<T>::PARTS; ++part) {
                    const Vector<double> pull =
                        2 * call.scales[side] * sums[side].parts[part] + call.scales[AB] * sums[1 - side].parts[part];
                    totals.parts[part] += pull * sums[side].parts[part] / 2, shared.parts[part] = rates.parts[part] * pull;
                }
                if (!call.gradients[side]) continue;
                const Vector<T> pull = shared.rounded(),
                                own = T(2 * call.scales[side] * !call.self_pairs[side]) * rates.rounded();
                for (Index i = side * n; i < (side ? count : n); ++i)
                    z[i * features + k] = pull - own * (z[i * features + k] - origin);
            }
        }
        for (Index lane = 0; lane < group.used; ++lane)
            call.set_total(start + lane, rates[lane] * totals[lane] + 0 * totals[lane]);
        for (int side : {0, 1})
            if (call.gradients[side]) group.template scatter<T>(sets, side, z + side * n * features, call.gradients[side]);
    }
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
    if (call.bandwidth_weights || call.per_bandwidth) return false;
    if (call.sets.float64) return linear_cmmd<double>(team, call, problem);
    return paired_rows(team, call, problem) || linear_cmmd<float>(team, call, problem);
}
