// Large tiles of float32 squared distances, with their bounds, in one pass.
#pragma once

#include <limits>
#include <vector>

#include "distances.h"

constexpr float INFINITE = std::numeric_limits<float>::infinity();

struct Bounds {
    float low = INFINITE, high = 0;
    Index near = 0;
};

// Fills a row of a tile from `distances(first column, columns left)`. Column `self` becomes infinite.
template <class Source>
Bounds fill_row(float* row, Index columns, Index self, float limit, Source distances) {
    Vector<float> low = INFINITE + Vector<float>{}, high = {}, lanes;
    Vector<std::int32_t> near = {};
    for (Index lane = 0; lane < LANES<float>; ++lane) lanes[lane] = lane;
    auto fill = [&](Index at, Index available) __attribute__((always_inline)) {
        const auto counts = (lanes < float(available)) & (lanes != float(self - at));
        const Vector<float> found = distances(at, available), kept = counts ? found : INFINITE;
        store<float>(row + at, kept, available);
        low = kept < low ? kept : low;
        high = counts & (found > high) ? found : high;
        near -= kept <= limit;
    };
    Index at = 0;
    for (; at + LANES<float> <= columns; at += LANES<float>) fill(at, LANES<float>);
    if (at < columns) fill(at, columns - at);
    Bounds bounds;
    for (Index lane = 0; lane < LANES<float>; ++lane)
        bounds = {std::min(bounds.low, low[lane]), std::max(bounds.high, high[lane]), bounds.near + near[lane]};
    return bounds;
}

inline Bounds merged(const std::vector<Bounds>& rows) {
    Bounds all;
    for (const Bounds& row : rows)
        all = {std::min(all.low, row.low), std::max(all.high, row.high), all.near + row.near};
    return all;
}

inline float pair_distance(const float* a, const float* b, Index features) {
    Vector<double> total = {};
    for (Index at = 0; at < features; at += LANES<double>) {
        const Vector<double> difference = load<double>(a + at, features - at) - load<double>(b + at, features - at);
        total += difference * difference;
    }
    return sum_lanes<double>(total);
}

// Turns products into distances. Unless there are over `most_near` near pairs, it redoes those directly.
inline Bounds expand(float* tile, Rows<float> a, Rows<float> b, const float* a_norms, const float* b_norms,
                     bool diagonal, float near_share, Index most_near, int threads) {
    std::vector<Bounds> rows(a.count);
#pragma omp parallel for schedule(static) num_threads(threads_for(a.count * b.count * 8, threads))
    for (Index i = 0; i < a.count; ++i) {
        float* row = tile + i * b.count;
        rows[i] = fill_row(row, b.count, diagonal ? i : -1, near_share * a_norms[i], [&](Index at, Index available) {
            return load<float>(b_norms + at, available) - 2 * load<float>(row + at, available) + a_norms[i];
        });
    }
    const Bounds first = merged(rows);
    if (first.near == 0 || first.near > most_near) return first;
#pragma omp parallel for schedule(dynamic, 16) num_threads(threads_for(first.near * (a.features + b.count), threads))
    for (Index i = 0; i < a.count; ++i) {
        if (!rows[i].near) continue;
        float* row = tile + i * b.count;
        const float limit = near_share * a_norms[i];
        rows[i].low = limit;  // The other pairs are beyond it.
        for (Index j = 0, left = rows[i].near; left && j < b.count; ++j)
            if (row[j] <= limit) {
                row[j] = pair_distance(a[i], b[j], a.features);
                rows[i].low = std::min(rows[i].low, row[j]), --left;
            }
    }
    return merged(rows);
}

// Distances of short rows, by direct differences. `columns` holds b transposed.
inline Bounds subtract(float* tile, Rows<float> a, const float* columns, Index width, bool diagonal, int threads) {
    std::vector<Bounds> rows(a.count);
#pragma omp parallel for schedule(static) num_threads(threads_for(a.count * width * 8, threads))
    for (Index i = 0; i < a.count; ++i)
        rows[i] = fill_row(tile + i * width, width, diagonal ? i : -1, 0, [&](Index at, Index available) {
            Vector<float> total = {};
            for (Index feature = 0; feature < a.features; ++feature) {
                const Vector<float> difference = load<float>(columns + feature * width + at, available) - a[i][feature];
                total += difference * difference;
            }
            return total;
        });
    return merged(rows);
}
