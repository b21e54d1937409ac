// Squared distances by direct differences, which need no centring and no repair of near pairs.
#pragma once

#include "vectors.h"

template <class Stored>
struct Rows {
    const Stored* data;
    Index count, features;

    // A tile that overhangs the last row repeats it.
    const Stored* operator[](Index row) const { return data + std::min(row, count - 1) * features; }
};

// Adds ‖a_i − b_j‖² to out[i * stride + j]; if `upper`, only where j ≥ i. A team of threads may share it.
template <class T, class Stored>
void add_distances(Rows<Stored> a, Rows<Stored> b, bool upper, double* out, Index stride) {
    constexpr Index ROWS = 4, COLUMNS = REGISTERS / 8;
    constexpr Index STRETCH = 32 * LANES<T>;  // stays in cache, and keeps float32 sums short
    for (Index start = 0; start < a.features; start += STRETCH) {
        const Index stop = std::min(start + STRETCH, a.features);
        // A row stays with one thread, so its stretches are added in order.
#pragma omp for schedule(static, 1) nowait
        for (Index row = 0; row < a.count; row += ROWS) {
            for (Index column = upper ? row : 0; column < b.count; column += COLUMNS) {
                Vector<T> sums[ROWS][COLUMNS] = {};
                auto add = [&](Index feature, Index available) __attribute__((always_inline)) {
                    Vector<T> right[COLUMNS];
                    for (Index j = 0; j < COLUMNS; ++j) right[j] = load<T>(b[column + j] + feature, available);
                    for (Index i = 0; i < ROWS; ++i) {
                        const Vector<T> left = load<T>(a[row + i] + feature, available);
                        for (Index j = 0; j < COLUMNS; ++j) sums[i][j] += (left - right[j]) * (left - right[j]);
                    }
                };
                Index feature = start;
                for (; feature + LANES<T> <= stop; feature += LANES<T>) add(feature, LANES<T>);
                if (feature < stop) add(feature, stop - feature);
                for (Index i = 0; i < ROWS; ++i)
                    for (Index j = 0; j < COLUMNS; ++j)
                        if (row + i < a.count && column + j < b.count && !(upper && column + j < row + i))
                            out[(row + i) * stride + column + j] += sum_lanes<T>(sums[i][j]);
            }
        }
    }
}
