// The register-blocked matrix product that every loop uses.
#pragma once

#include "team.h"

constexpr Index PANEL_VECTORS = REGISTERS / 8;
// The columns that one pass of the product covers. Right factors are stored in panels of this width.
template <class T>
constexpr Index PANEL = LANES<T> * PANEL_VECTORS;
// So many rows of a panel stay in the first cache while the left factor's rows go past them.
template <class T>
constexpr Index PANEL_DEPTH = std::min<Index>(256, (32 << 10) / sizeof(T) / PANEL<T>);

template <class T>
struct Matrix {
    T* data;
    Index row_stride, column_stride = 1;

    T& operator()(Index row, Index column) const { return data[row * row_stride + column * column_stride]; }
    Matrix from(Index row, Index column) const { return {&(*this)(row, column), row_stride, column_stride}; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

enum class Write { SET, ADD, SUBTRACT };

// Each step also asks for a cache line of what is `upcoming`. The wait for a panel would else cost a fifth of the time.
template <class T, int ROWS, int VECTORS>
void multiply_in_registers(const Matrix<T>& left, const Matrix<T>& right, Index depth, const Matrix<T>& out, Write write,
                           const char* upcoming) {
    Vector<T> sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] = Vector<T>{};
    const T *a = left.data, *b = right.data;
    const Index a_down = left.row_stride, a_across = left.column_stride, b_down = right.row_stride;
    for (Index k = 0; k < depth; ++k, a += a_across, b += b_down) {
        __builtin_prefetch(a + 8 * a_across);
        __builtin_prefetch(upcoming + 64 * k, 0, 2);
        Vector<T> row[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v) row[v] = load<T>(b + v * LANES<T>);
        UNROLL for (int i = 0; i < ROWS; ++i) {
            const T factor = a[i * a_down];
            UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] += factor * row[v];
        }
    }
    T* const first = out.data;
    const Index down = out.row_stride;
    const T sign = write == Write::SUBTRACT ? -1 : 1;
    UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (int v = 0; v < VECTORS; ++v) {
        T* target = first + i * down + v * LANES<T>;
        store<T>(target, write == Write::SET ? sums[i][v] : load<T>(target) + sign * sums[i][v]);
    }
}

// `rows` × `columns` of left · right, for at most a panel of columns. `right` and `out` hold whole vectors.
// `next_right` is the panel of the next call, if it may have left the cache.
template <class T, int VECTORS = PANEL_VECTORS>
void multiply_panel(Matrix<T> left, Matrix<T> right, Index rows, Index columns, Index depth, Matrix<T> out, Write write,
                    const T* next_right = nullptr) {
    if constexpr (VECTORS > 1)
        if (columns <= (VECTORS - 1) * LANES<T>)
            return multiply_panel<T, VECTORS - 1>(left, right, rows, columns, depth, out, write, next_right);
    for (Index fetched = 0; rows > 0; fetched += depth * 64) {
        const bool fetches = next_right && fetched < Index(depth * PANEL<T> * sizeof(T));
        const char* upcoming = fetches ? (const char*)next_right + fetched : (const char*)right.data;
        const Index step = rows >= 6 && rows != 8 ? 6 : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
        (step == 6   ? multiply_in_registers<T, 6, VECTORS>
         : step == 4 ? multiply_in_registers<T, 4, VECTORS>
         : step == 2 ? multiply_in_registers<T, 2, VECTORS>
                     : multiply_in_registers<T, 1, VECTORS>)(left, right, depth, out, write, upcoming);
        left = left.from(step, 0), out = out.from(step, 0), rows -= step;
    }
}

// Copies a matrix whose rows or columns are contiguous. Rows of `target` are filled up to whole vectors with 0.
template <class T, class Stored>
void copy_matrix(Matrix<Stored> source, Index rows, Index columns, Matrix<T> target) {
    if (source.column_stride == 1) {
        for (Index i = 0; i < rows; ++i)
            for (Index j = 0; j < columns; j += LANES<T>) store<T>(&target(i, j), load<T>(&source(i, j), columns - j));
        return;
    }
    for (Index j = 0; j < columns; j += LANES<T>)
        for (Index i = 0; i < rows; i += LANES<T>) {
            Vector<T> square[LANES<T>];
            UNROLL for (Index lane = 0; lane < LANES<T>; ++lane) square[lane] =
                j + lane < columns ? load<T>(&source(i, j + lane), rows - i) : Vector<T>{};
            transpose<T>(square);
            UNROLL for (Index lane = 0; lane < LANES<T>; ++lane) if (i + lane < rows)
                store<T>(&target(i + lane, j), square[lane]);
        }
}

// out = left · right, for matrices of any size whose rows or columns are contiguous.
template <class T>
void multiply(Team& team, Matrix<T> left, Matrix<T> right, Index rows, Index columns, Index depth, Matrix<T> out) {
    constexpr Index DEPTH = 256, WIDTH = 4 * 64, STRIDE = WIDTH + LANES<T>, LEFT_STRIDE = DEPTH + LANES<T>;
    const Index across = ceil_div(columns, WIDTH);
    const Index height = round_up(ceil_div(rows, std::max(ceil_div(rows, 288), ceil_div(2 * team.threads, across))), 6);
    team.for_each(ceil_div(rows, height) * across, [&](Index task) {
        const Index top = task / across * height, first = task % across * WIDTH;
        const Index n = std::min(height, rows - top), m = std::min(WIDTH, columns - first);
        Scratch scratch;
        const Matrix<T> sums{scratch.take<T>(n * STRIDE), STRIDE}, panel{scratch.take<T>(DEPTH * PANEL<T>), PANEL<T>};
        const Matrix<T> block{scratch.take<T>(n * LEFT_STRIDE), LEFT_STRIDE};
        for (Index k = 0; k < depth; k += DEPTH) {
            const Index length = std::min(DEPTH, depth - k);
            const bool reused = m > PANEL<T> || left.column_stride != 1;
            if (reused) copy_matrix(left.from(top, k), n, length, block);
            for (Index j = 0; j < m; j += PANEL<T>) {
                const Index width = std::min(PANEL<T>, m - j);
                copy_matrix(right.from(k, first + j), length, width, panel);
                multiply_panel(reused ? block : left.from(top, k), panel, n, width, length, sums.from(0, j),
                               k ? Write::ADD : Write::SET);
            }
        }
        for (Index i = 0; i < n; ++i) std::copy_n(&sums(i, 0), m, &out(top + i, first));
    });
}
