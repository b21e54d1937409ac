// The float64 sums of a set's columns and of their squares, about an origin amid the rows.
#pragma once

#include "arguments.h"

struct Moments {
    double *sums, *squares;  // with room for whole vectors

    template <class Stored>
    Moments(Team& team, Scratch& scratch, Matrix<const Stored> rows, Index count, Index features, const Stored* origin) {
        constexpr Index STEP = LANES<double>, RUN = 8, MOST_SHARES = 16;
        const Index padded = round_up(features, STEP);
        const Index height = round_up(std::max(ceil_div(count, MOST_SHARES), ceil_div(32768, features)), RUN);
        const Index shares = ceil_div(count, height);
        sums = scratch.zeros<double>(2 * padded * shares), squares = sums + padded;
        team.for_ranges(count, height, [&](Index start, Index stop) {
            double* own = sums + start / height * 2 * padded;
            for (Index top = start; top < stop; top += RUN)
                for (Index k = 0; k < features; k += STEP) {
                    const Vector<double> zero = load<double>(origin + k, features - k);
                    Vector<double> sum = load<double>(own + k), square = load<double>(own + padded + k);
                    for (Index i = top; i < std::min(stop, top + RUN); ++i) {
                        const Vector<double> step = load<double>(&rows(i, k), features - k) - zero;
                        sum += step, square += step * step;
                    }
                    store<double>(own + k, sum), store<double>(own + padded + k, square);
                }
        });
        for (Index share = 1; share < shares; ++share)
            for (Index k = 0; k < 2 * padded; ++k) sums[k] += sums[share * 2 * padded + k];
    }
};

// Of one of two sets, about the first row of the first.
inline Moments moments_of(Team& team, Scratch& scratch, const Sets& sets, int side, Index problem) {
    const char *rows = sets.set(side, problem), *origin = sets.set(0, problem);
    const Index stride = sets.row_bytes(side) / sets.item_bytes(), count = sets.rows[side];
    if (sets.float64) return {team, scratch, {(const double*)rows, stride}, count, sets.features, (const double*)origin};
    return {team, scratch, {(const float*)rows, stride}, count, sets.features, (const float*)origin};
}

// Half the mean squared distance between distinct rows of both sets.
inline double summed_variance(Team& team, const Sets& sets, Index problem) {
    Scratch scratch;
    const Moments first = moments_of(team, scratch, sets, 0, problem);
    const Moments second = sets.data[1] ? moments_of(team, scratch, sets, 1, problem) : first;
    const double count = sets.total_rows(), both = sets.data[1] != nullptr;
    double total = 0;
    for (Index k = 0; k < sets.features; ++k) {
        const double sum = first.sums[k] + both * second.sums[k];
        total += first.squares[k] + both * second.squares[k] - sum * sum / count;
    }
    return total / (count - 1);
}
