// t by direct differences, which need no centring and no repair of near pairs, or by dot products.
#pragma once

#include "arguments.h"

template <bool RADIAL, class V>
INLINE inline V pair_term(V left, V right) {
    return RADIAL ? (left - right) * (left - right) : left * right;
}

// A set with its features as rows, padded with zeros.
template <class T>
struct Columns {
    Index stride;
    std::vector<T> data;

    template <class Stored>
    explicit Columns(Rows<Stored> rows)
        : stride((rows.count + 2 * PADDING - 1) / PADDING * PADDING + 16), data(stride * rows.features) {
        for (Index j = 0; j < rows.count; ++j)
            for (Index feature = 0; feature < rows.features; ++feature) data[feature * stride + j] = rows[j][feature];
    }
    const T* operator[](Index feature) const { return &data[feature * stride]; }
};

// The lanes take consecutive features.
template <class T, bool RADIAL, class Stored>
void add_long_rows(Rows<Stored> a, Rows<Stored> b, bool upper, double* out, Index stride) {
    constexpr Index ROWS = 4, COLUMNS = REGISTERS / 8;
    constexpr Index STRETCH = 96 * LANES<T>;  // stays in cache, and keeps float32 sums short
    for (Index start = 0; start < a.features; start += STRETCH) {
        const Index stop = std::min(start + STRETCH, a.features);
        // A row stays with one thread, so its stretches are added in order.
#pragma omp for schedule(static, 1) nowait
        for (Index row = 0; row < a.count; row += ROWS) {
            for (Index column = upper ? row : 0; column < b.count; column += COLUMNS) {
                Vector<T> sums[ROWS][COLUMNS] = {};
                auto add = [&](Index feature, Index available) INLINE {
                    Vector<T> right[COLUMNS];
                    for (Index j = 0; j < COLUMNS; ++j) right[j] = load<T>(b[column + j] + feature, available);
                    for (Index i = 0; i < ROWS; ++i) {
                        const Vector<T> left = load<T>(a[row + i] + feature, available);
                        for (Index j = 0; j < COLUMNS; ++j) sums[i][j] += pair_term<RADIAL>(left, right[j]);
                    }
                };
                Index feature = start;
                for (; feature + LANES<T> <= stop; feature += LANES<T>) add(feature, LANES<T>);
                if (feature < stop) add(feature, stop - feature);
                for (Index i = 0; i < ROWS; ++i)
                    for (Index j = 0; j < COLUMNS; ++j)
                        if (row + i < a.count && column + j < b.count)
                            out[(row + i) * stride + column + j] += sum_lanes<T>(sums[i][j]);
            }
        }
    }
}

// The lanes take consecutive rows of b, so no pair needs a sum across lanes.
template <class T, bool RADIAL, class Stored>
void add_short_rows(Rows<Stored> a, Rows<Stored> b, bool upper, double* out, Index stride) {
    constexpr Index ROWS = 4, WIDTH = 2, STRETCH = 32;
    const Columns<T> columns(b);
#pragma omp for schedule(static, 1) nowait
    for (Index row = 0; row < a.count; row += ROWS)
        for (Index column = upper ? row : 0; column < b.count; column += WIDTH * LANES<T>)
            for (Index start = 0; start < a.features; start += STRETCH) {
                Vector<T> sums[ROWS][WIDTH] = {};
                for (Index feature = start; feature < std::min(start + STRETCH, a.features); ++feature)
                    for (Index i = 0; i < ROWS; ++i)
                        for (Index k = 0; k < WIDTH; ++k)
                            sums[i][k] += pair_term<RADIAL>(T(a[row + i][feature]) - Vector<T>{},
                                                            load<T>(columns[feature] + column + k * LANES<T>));
                T found[ROWS][WIDTH * LANES<T>];
                std::memcpy(found, sums, sizeof found);
                for (Index i = 0; i < std::min(ROWS, a.count - row); ++i)
                    for (Index j = 0; j < WIDTH * LANES<T>; j += LANES<double>) {
                        double* place = out + (row + i) * stride + column + j;
                        store<double>(place, load<double>(place) + load<double>(found[i] + j));
                    }
            }
}

// A block's t, in rows that are padded. If `upper`, only from the diagonal on. A team of threads fills it.
struct Arguments {
    Index stride;
    std::vector<double> data;

    Arguments(Index rows, Index columns) : stride(columns + 4 * LANES<double>), data(rows * stride + PADDING) {}
    double* operator[](Index row) { return &data[row * stride]; }

    template <class T, class Stored>
    void fill(Rows<Stored> a, Rows<Stored> b, bool radial, bool upper) {
        const bool short_rows = a.features <= 128;
        if (radial)
            (short_rows ? add_short_rows<T, true, Stored> : add_long_rows<T, true, Stored>)(a, b, upper, data.data(),
                                                                                            stride);
        else
            (short_rows ? add_short_rows<T, false, Stored> : add_long_rows<T, false, Stored>)(a, b, upper, data.data(),
                                                                                              stride);
    }
};

template <class T>
double pair_distance(const T* a, const T* b, Index features) {
    constexpr Index PARTS = 4, STRETCH = 32 * PARTS * LANES<T>;
    double total = 0;
    for (Index start = 0; start < features; start += STRETCH) {
        Vector<T> sums[PARTS] = {};
        const Index stop = std::min(start + STRETCH, features);
        Index at = start;
        for (; at + PARTS * LANES<T> <= stop;)
            for (Index k = 0; k < PARTS; ++k, at += LANES<T>)
                sums[k] += pair_term<true>(load<T>(a + at), load<T>(b + at));
        for (; at < stop; at += LANES<T>)
            sums[0] += pair_term<true>(load<T>(a + at, stop - at), load<T>(b + at, stop - at));
        total += sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total;
}
