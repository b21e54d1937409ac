// The float64 sums of a set's columns and of their squares, about an origin amid the rows.
#pragma once

#include "arguments.h"

// For a pass over a set's numbers. Small sets are one task, and are spared the division.
inline Index rows_to_a_task(Index rows, Index features) {
    constexpr Index NUMBERS = 32768, MOST_TASKS = 16;
    return rows * features <= NUMBERS ? rows : round_up(std::max(ceil_div(rows, MOST_TASKS), ceil_div(NUMBERS, features)), 8);
}

struct Moments {
    double *sums, *squares;  // with room for whole vectors

    template <class Stored>
    Moments(Team& team, Scratch& scratch, Matrix<const Stored> rows, Index count, Index features, const Stored* origin) {
        constexpr Index STEP = LANES<double>, RUN = 8;
        const Index padded = round_up(features, STEP), height = rows_to_a_task(count, features);
        const Index shares = height == count ? 1 : ceil_div(count, height);
        sums = scratch.take<double>(2 * padded * shares), squares = sums + padded;
        team.for_ranges(count, height, [=, sums = sums](Index start, Index stop) {
            double* own = start ? sums + start / height * 2 * padded : sums;
            for (Index top = start; top < stop; top += RUN) {
                const Stored *first = &rows(top, 0), *end = first + std::min(RUN, stop - top) * rows.row_stride;
                auto add = [&](Index k, Index available) INLINE {
                    const Vector<double> zero = load<double>(origin + k, available);
                    Vector<double> sum = {}, square = {};
                    for (const Stored* row = first; row < end; row += rows.row_stride) {
                        const Vector<double> step = load<double>(row + k, available) - zero;
                        sum += step, square += step * step;
                    }
                    if (top > start) sum += load<double>(own + k), square += load<double>(own + padded + k);
                    store<double>(own + k, sum), store<double>(own + padded + k, square);
                };
                for (Index k = 0; k + STEP <= features; k += STEP) add(k, STEP);
                if (features % STEP) add(padded - STEP, features % STEP);
            }
        });
        for (Index share = 1; share < shares; ++share)
            for (Index k = 0; k < 2 * padded; ++k) sums[k] += sums[share * 2 * padded + k];
    }
};

// Of one of two sets, about the first row of the first.
inline Moments moments_of(Team& team, Scratch& scratch, const Sets& sets, int side, Index problem) {
    const char *rows = sets.set(side, problem), *origin = sets.set(0, problem);
    const Index stride = sets.row_stride(side), count = sets.rows[side];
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
