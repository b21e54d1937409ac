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
    Buffer<T> data;

    template <class Stored>
    explicit Columns(Rows<Stored> rows) : stride(round_up(rows.count, PADDING) + 16), data(stride * rows.features, 0) {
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
            if (start == 0) std::fill_n(out + row * stride, std::min(ROWS, a.count - row) * stride, 0);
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

// The lanes take consecutive rows of b, so no pair needs a sum across lanes. A strip of them stays in cache.
template <class T, bool RADIAL, class Stored>
void add_short_rows(Rows<Stored> a, Rows<Stored> b, bool upper, double* out, Index stride) {
    constexpr Index ROWS = 4, WIDTH = 2, STEP = WIDTH * LANES<T>, STRETCH = 32;
    Buffer<T> strip(a.features * STEP);
#pragma omp for schedule(static, 1) nowait
    for (Index column = 0; column < b.count; column += STEP) {
        for (Index j = 0; j < STEP; ++j) {
            const Stored* source = b[column + j];
            for (Index feature = 0; feature < a.features; ++feature) strip[feature * STEP + j] = source[feature];
        }
        for (Index row = 0; row < (upper ? std::min(column + STEP, a.count) : a.count); row += ROWS) {
            const Stored* const own[ROWS] = {a[row], a[row + 1], a[row + 2], a[row + 3]};
            Vector<T> totals[ROWS][WIDTH] = {};
            for (Index start = 0; start < a.features; start += STRETCH) {
                Vector<T> sums[ROWS][WIDTH] = {};
                for (Index feature = start, stop = std::min(start + STRETCH, a.features); feature < stop; ++feature)
                    for (Index i = 0; i < ROWS; ++i)
                        for (Index k = 0; k < WIDTH; ++k)
                            sums[i][k] += pair_term<RADIAL>(T(own[i][feature]) - Vector<T>{},
                                                            load<T>(&strip[feature * STEP + k * LANES<T>]));
                for (Index i = 0; i < ROWS; ++i)
                    for (Index k = 0; k < WIDTH; ++k) totals[i][k] += sums[i][k];
            }
            T found[ROWS][STEP];
            std::memcpy(found, totals, sizeof found);
            for (Index i = 0; i < std::min(ROWS, a.count - row); ++i)
                for (Index j = 0; j < STEP; j += LANES<double>)
                    store<double>(out + (row + i) * stride + column + j, load<double>(found[i] + j));
        }
    }
}

// A block's t. If `upper`, only from the diagonal on. A team of threads fills it.
struct Arguments {
    Index columns, stride;
    Buffer<double> data;

    Arguments(Index rows, Index columns)
        : columns(columns), stride(round_up(columns, 2 * LANES<float>) + 8), data(rows * stride) {}
    const double* operator[](Index row) const { return &data[row * stride]; }

    // A row from `first` on, padded for a Mixture.
    void copy_row(Index row, Index first, double* t) const {
        std::fill_n(std::copy((*this)[row] + first, (*this)[row] + columns, t), 4 * LANES<double>, (*this)[row][columns - 1]);
    }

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
