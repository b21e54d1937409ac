// The rules that are settled before a sweep: the scale, and a spread that passes over some rows.
#pragma once

#include "bandwidths.h"

constexpr Index SCALE_ROWS = 16;  // as in task.py

inline Index counted_rows(const Sets& sets, int side, Index problem) {
    const Index rows = sets.data[side] ? sets.rows[side] : 0;
    const double* weights = sets.row_weights[side];
    return weights ? rows - std::count(weights + problem * rows, weights + (problem + 1) * rows, 0.0) : rows;
}

// The square of the power of two by which blind bandwidths are moved, as `spreads.squared_scale` defines it.
template <class Stored>
double squared_scale(const Sets& sets, Index problem) {
    const double below = std::pow(tolerances.blind_below, 2), above = std::pow(tolerances.blind_above, 2);
    double typical_if_wide = 0, typical_if_narrow = 0;
    bool seen = false;
    for (int side : {0, 1}) {
        const Index count = counted_rows(sets, side, problem), size = std::min(count, SCALE_ROWS);
        const double* weights = sets.row_weights[side] ? sets.row_weights[side] + problem * sets.rows[side] : nullptr;
        const Stored* sample[SCALE_ROWS];
        double squares[SCALE_ROWS * SCALE_ROWS / 2];
        Index pairs = 0, within_reach = 0;
        // Most data show after a few pairs that the bandwidths are not blind.
        auto settled = [&] { return seen && 20 * within_reach > size * (size - 1); };
        for (Index i = 0, row = 0, passed = 0; i < size && !settled(); ++i) {
            const Index rank = (i * 65536 + i * 40503 % 65536) * std::max(count, SCALE_ROWS) / (65536 * SCALE_ROWS);
            while (weights && (weights[row] == 0 || passed < rank)) passed += weights[row++] != 0;
            sample[i] = (const Stored*)sets.set(side, problem, weights ? row : rank);
            for (Index j = 0; j < i && !settled(); ++j) {
                double t = squared_distance<Stored>(sample[i], sample[j], sets.features);
                if (t < tolerances.least_size || t > tolerances.most_size)
                    t = squared_distance<double>(sample[i], sample[j], sets.features);
                if (t > 0 && t < INFINITY) squares[pairs++] = t, within_reach += t <= above, seen |= t >= below;
            }
        }
        if (settled() || !pairs) continue;
        std::nth_element(squares, squares + (pairs - 1) / 2, squares + pairs);
        typical_if_narrow = std::max(typical_if_narrow, squares[(pairs - 1) / 2]);
        if (10 * within_reach <= pairs) typical_if_wide = std::max(typical_if_wide, squares[(pairs - 1) / 2]);
    }
    const double typical = seen ? typical_if_wide : typical_if_narrow;
    return typical ? std::ldexp(1, std::ilogb(2 * typical / std::pow(tolerances.typical_distance, 2)) & ~1) : 1;
}

// Writes the rates that a rule of the mean or the median gives for all rows.
inline int write_rates(Team& team, const Sets& sets, Index problem) {
    return cheapest_first(sets, [&](auto zero, bool clustered) {
        Scratch scratch;
        return Prepared<decltype(zero)>(team, scratch, sets, problem, clustered).publish_rates();
    });
}

inline bool is_settled_first(const Sets& sets, Index problem) {
    return sets.rule == SCALE || (sets.rule != GIVEN && sets.row_weights[0] &&
                                  counted_rows(sets, 0, problem) + counted_rows(sets, 1, problem) < sets.total_rows());
}

// What such a rule divides the rates by.
inline double settled_divisor(Team& team, const Sets& sets, Index problem) {
    if (sets.rule == SCALE) return sets.float64 ? squared_scale<double>(sets, problem) : squared_scale<float>(sets, problem);
    Scratch scratch;
    const Index bytes = sets.row_bytes(0);
    char* rows = scratch.take<char>(sets.total_rows() * bytes);
    double one = 1, rate = 1;
    Sets counted{sets.profile, {rows}, {&one}, &rate, 1, {}, sets.features, 1, sets.float64, 1, false, sets.rule};
    for (int side : {0, 1})
        for (Index row = 0; sets.data[side] && row < sets.rows[side]; ++row)
            if (sets.row_weights[side][problem * sets.rows[side] + row] != 0)
                std::memcpy(rows + counted.rows[0]++ * bytes, sets.set(side, problem, row), bytes);
    if (counted.rows[0] > 1) write_rates(team, counted, 0);
    return 1 / rate;
}

// Writes a problem's rates over that divisor, where the caller wants them or else into `room`.
inline double* divided_rates(const Sets& sets, Index problem, double divisor, double* room = nullptr) {
    double* rates = sets.resolved_rates ? sets.resolved_rates + problem * sets.bandwidths : room;
    for (Index index = 0; index < sets.bandwidths; ++index) rates[index] = sets.rates.of(problem)[index] / divisor;
    return rates;
}
