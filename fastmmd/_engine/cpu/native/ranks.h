// The energy kernel of one feature, as in the CRPS. Its gradient is a sum of signs, which counting gives exactly,
// and its value follows from that, as Σ |z_i − z_j| = Σ z_i · sign sum_i.
#pragma once

#include "lanes.h"

inline bool suits_ranks(const PairSumCall& call) {
    constexpr Index MOST_ROWS_ALONE = 64;  // A few larger problems would leave lanes and threads idle.
    const Sets& sets = call.sets;
    const Profile& profile = sets.profile;
    const bool absolute =
        !std::strcmp(profile.formula, "energy") && profile.exponent == 0.5 && !profile.order && !profile.squared;
    const bool uniform = !call.weights[AB].left && !call.weights[AB].dense && call.scales[BB] && sets.draws == 1;
    return absolute && uniform && sets.features == 1 && !call.bandwidth_weights &&
           (sets.batch >= 4 || sets.total_rows() <= MOST_ROWS_ALONE);
}

// For each of `own` and each of `others` that is less, adds 1 to the first's sum and takes 1 from the second's.
template <class T, int ROWS = 4>
void count_less(const Vector<T>* own, Index n, Mask<T>* own_sums, const Vector<T>* others, Index m, Mask<T>* other_sums) {
    for (; n >= ROWS; n -= ROWS, own += ROWS, own_sums += ROWS) {
        Mask<T> sums[ROWS] = {};
        Vector<T> rows[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) rows[i] = own[i];
        for (Index j = 0; j < m; ++j) {
            const Vector<T> other = others[j];
            Mask<T> sum = other_sums[j];
            UNROLL for (int i = 0; i < ROWS; ++i) {
                const Mask<T> less = other < rows[i];  // −1 where it is
                sums[i] -= less, sum += less;
            }
            other_sums[j] = sum;
        }
        UNROLL for (int i = 0; i < ROWS; ++i) own_sums[i] += sums[i];
    }
    if constexpr (ROWS > 1) count_less<T, 1>(own, n, own_sums, others, m, other_sums);
}

template <class T>
void sum_by_ranks(const PairSumCall& call, Index start, Index stop) {
    const Sets& sets = call.sets;
    const Index n = sets.rows[0], m = sets.rows[1], count = n + m;
    Scratch scratch;
    Vector<T>* z = scratch.zeros<Vector<T>>(count + LANES<T>);
    Mask<T>*within = scratch.take<Mask<T>>(2 * count), *between = within + count;
    for (; start < stop; start += LANES<T>) {
        const Group<T> group(std::min(LANES<T>, stop - start), [&](Index lane) { return start + lane; });
        for (int side : {0, 1}) group.template gather<T>(sets, side, z + side * n);
        std::fill_n(within, 2 * count, Mask<T>{});
        count_less<T>(z, n, within, z, n, within), count_less<T>(z + n, m, within + n, z + n, m, within + n);
        count_less<T>(z, n, between, z + n, m, between + n), count_less<T>(z + n, m, between + n, z, n, between);

        Wide<T> totals, roots = group.first_rates(sets);
        for (auto& part : roots.parts) part = root(part);
        const Vector<T> origin = z[0];
        for (Index i = 0; i < count; ++i) {
            const Vector<T> own = __builtin_convertvector(within[i], Vector<T>),
                            other = __builtin_convertvector(between[i], Vector<T>);
            Wide<T> gradient;
            UNROLL for (Index part = 0; part < Wide<T>::PARTS; ++part) {
                const auto wide = [&](const Vector<T>& values) INLINE { return Wide<T>::part_of(values, part); };
                gradient.parts[part] = -roots.parts[part] * (2 * call.scales[i >= n] * wide(own) + call.scales[AB] * wide(other));
                totals.parts[part] += gradient.parts[part] * (wide(z[i]) - wide(origin));
            }
            z[i] = gradient.rounded();
        }
        for (auto& part : totals.parts) part += 0 * part;  // Infinity becomes NaN.
        for (Index lane = 0; lane < group.used; ++lane) call.set_total(start + lane, totals[lane]);
        Wide<T> spoiled = totals;
        for (auto& part : spoiled.parts) part *= 0;
        if (const Vector<T> zeros = spoiled.rounded(); any_lane(zeros != 0))
            for (Index i = 0; i < count; ++i) z[i] += zeros;
        for (int side : {0, 1})
            if (call.gradients[side]) group.template scatter<T>(sets, side, z + side * n, call.gradients[side]);
    }
}
