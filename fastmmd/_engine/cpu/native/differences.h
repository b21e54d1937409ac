// The distances and gradients of a group of small problems, by direct differences.
//
// The pairs of rows i < j are numbered row by row, and each has a vector with a lane for each problem. For a kernel of
// the dot product, each row's pair with itself follows. The gradient of row i is Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j.
#pragma once

#include "lanes.h"

// For short rows, the problems stay across the lanes.
template <class T, class Stored, bool RADIAL>
class AcrossProblems {
public:
    using V = Vector<T>;

    AcrossProblems(const PairSumCall& call, Scratch& scratch)
        : call(call), z(scratch.take<V>(count * features)), pulls(scratch.zeros<V>(count * features + LANES<T>)) {}

    void write_arguments(const Group<T>& group, V* t) const {
        for (int side = 0; side < (sets.data[1] ? 2 : 1); ++side)
            group.template gather<Stored>(sets, side, z + side * n * features);
        in_steps<4>(0, features, [&, count = count, features = features](auto width, Index k) INLINE {
            constexpr int WIDTH = width;
            V* out = t;
            for (Index i = 0; i < count; ++i) {
                V own[WIDTH], sum = {};
                UNROLL for (int at = 0; at < WIDTH; ++at) own[at] = z[i * features + k + at], sum += own[at] * own[at];
                if (V& self = t[count * (count - 1) / 2 + i]; !RADIAL) self = k ? self + sum : sum;
                for (const V *other = z + (i + 1) * features + k, *end = z + count * features; other < end; other += features) {
                    sum = k ? *out : V{};
                    UNROLL for (int at = 0; at < WIDTH; ++at) sum +=
                        RADIAL ? (own[at] - other[at]) * (own[at] - other[at]) : own[at] * other[at];
                    *out++ = sum;
                }
            }
        });
    }

    // Writes the gradients that are wanted, and their squared norms.
    void write_gradients(const Group<T>& group, const V* coefficients, V (&norms)[2]) const {
        std::fill_n(pulls, count * features, V{});
        in_steps<4>(0, features, [&, count = count, features = features, z = z, pulls = pulls](auto width, Index k) INLINE {
            constexpr int WIDTH = width;
            const V* coefficient = coefficients;
            for (Index i = 0; i < count; ++i) {
                V own[WIDTH], sums[WIDTH];
                UNROLL for (int at = 0; at < WIDTH; ++at) {
                    own[at] = z[i * features + k + at], sums[at] = pulls[i * features + k + at];
                    if (!RADIAL) sums[at] += coefficients[count * (count - 1) / 2 + i] * own[at];
                }
                const Index first = call.gradients[0] ? i + 1 : std::max(i + 1, n);
                coefficient += first - i - 1;
                for (Index place = first * features + k; place < count * features; place += features) {
                    const V factor = *coefficient++;
                    UNROLL for (int at = 0; at < WIDTH; ++at) {
                        const V step = own[at] - z[place + at];
                        sums[at] += factor * (RADIAL ? step : z[place + at]);
                        pulls[place + at] += factor * (RADIAL ? -step : own[at]);
                    }
                }
                UNROLL for (int at = 0; at < WIDTH; ++at) pulls[i * features + k + at] = sums[at];
            }
        });
        for (int side : {0, 1}) {
            if (!call.gradients[side]) continue;
            const V* gradient = pulls + side * n * features;
            V norm = {};
            for (Index at = 0; at < sets.rows[side] * features; ++at) norm += gradient[at] * gradient[at];
            norms[side] = norm;
            group.template scatter<Stored>(sets, side, gradient, call.gradients[side]);
        }
    }

private:
    const PairSumCall& call;
    const Sets& sets = call.sets;
    const Index n = sets.rows[0], count = sets.total_rows(), features = sets.features;
    V *const z, *const pulls;  // (rows, features)
};

// For longer rows, the lanes run along the features, of one problem at a time.
template <class T, class Stored, bool RADIAL>
class AlongFeatures {
public:
    using V = Vector<T>;
    static constexpr Index L = LANES<T>;

    AlongFeatures(const PairSumCall& call, Scratch& scratch)
        : call(call),
          copies(scratch.take<T>(count * stride)),
          z(scratch.take<const T*>(count)),
          matrix(scratch.take<T>(count * count)),
          sums(scratch.take<double>(entries)) {}

    void write_arguments(const Group<T>& group, V* t) const {
        for (Index lane = 0; lane < group.used; ++lane) {
            std::fill_n(sums, entries, 0);
            for (Index k = 0; k < features; k += chunk * L) add_arguments(take_chunk(group.problems[lane], k));
            for (Index pair = 0; pair < entries; ++pair)
                lane ? void(t[pair][lane] = sums[pair]) : void(t[pair] = broadcast<T>(sums[pair]));
        }
    }

    void write_gradients(const Group<T>& group, const V* coefficients, V (&norms)[2]) const {
        for (Index lane = 0; lane < group.used; ++lane) {
            for (Index i = 0, pair = 0; i < count; ++i) {
                matrix[i * count + i] = RADIAL ? 0 : coefficients[pairs + i][lane];
                for (Index j = i + 1; j < count; ++j) matrix[i * count + j] = matrix[j * count + i] = coefficients[pair++][lane];
            }
            V squares[2] = {};
            for (Index k = 0; k < features; k += chunk * L) {
                const Index vectors = take_chunk(group.problems[lane], k);
                for (Index i = call.gradients[0] ? 0 : n; i < (call.gradients[1] ? count : n); ++i) {
                    const int side = i >= n;
                    Stored* target = (Stored*)(call.gradients[side] + sets.offset(side, group.problems[lane], i - side * n));
                    squares[side] += write_row(i, vectors, target + k, features - k);
                }
            }
            for (int side : {0, 1}) norms[side][lane] = sum_lanes<T>(squares[side]);
        }
    }

private:
    const PairSumCall& call;
    const Sets& sets = call.sets;
    const Index n = sets.rows[0], count = sets.total_rows(), features = sets.features;
    const Index pairs = count * (count - 1) / 2, entries = pairs + (RADIAL ? 0 : count);
    // So many vectors of every row stay in the first cache. An odd number of lines spreads them over it.
    const Index chunk = std::clamp<Index>(24576 / VECTOR_BYTES / count / 8 * 8, 16, 64), stride = chunk * L + 64 / sizeof(T);
    T* const copies;
    const T** const z;  // each row's chunk
    T* const matrix;
    double* const sums;

    // Returns the number of vectors in a row. A few rows cannot crowd each other out of the cache, and need no copy.
    Index take_chunk(Index problem, Index first) const {
        const Index length = std::min(chunk * L, features - first), whole = length / L * L;
        for (Index i = 0; i < count; ++i) {
            const Stored* row = (const Stored*)sets.set(i >= n, problem, i >= n ? i - n : i) + first;
            T* target = copies + i * stride;
            z[i] = sizeof(T) == sizeof(Stored) && count <= 8 && length % L == 0 ? (const T*)row : target;
            if (z[i] != target) continue;
            for (Index k = 0; k < whole; k += L) store<T>(target + k, load<T>(row + k));
            if (length % L) store<T>(target + whole, load<T>(row + whole, length % L));
        }
        return ceil_div(length, L);
    }

    template <int ROWS, int COLUMNS>
    INLINE void add_tile(Index top, Index left, Index vectors) const {
        V parts[ROWS][COLUMNS] = {};
        for (Index k = 0; k < vectors * L; k += L) UNROLL for (int j = 0; j < COLUMNS; ++j) {
                const V other = load<T>(z[left + j] + k);
                UNROLL for (int i = 0; i < ROWS; ++i) {
                    const V own = load<T>(z[top + i] + k);
                    parts[i][j] += RADIAL ? (own - other) * (own - other) : own * other;
                }
            }
        UNROLL for (int i = 0; i < ROWS; ++i) {
            const Index row = top + i;
            double* target = sums + (top == left ? pairs + row : row * (2 * count - row - 3) / 2 + left - 1);
            UNROLL for (int j = 0; j < COLUMNS; ++j) target[j] += sum_lanes<T>(parts[i][j]);
        }
    }

    void add_arguments(Index vectors) const {
        for (Index i = 0; i + 1 < count; i += 2) {
            add_tile<1, 1>(i, i + 1, vectors);
            in_steps<4>(i + 2, count, [&](auto width, Index j) INLINE { add_tile<2, width>(i, j, vectors); });
        }
        for (Index i = 0; !RADIAL && i < count; ++i) add_tile<1, 1>(i, i, vectors);
    }

    // Returns the squares of what it wrote.
    V write_row(Index i, Index vectors, Stored* target, Index available) const {
        V squares = {};
        in_steps<REGISTERS / 4>(0, vectors, [&, count = count](auto width, Index first) INLINE {
            constexpr int WIDTH = width;
            V own[WIDTH], pulls[WIDTH] = {};
            UNROLL for (int v = 0; v < WIDTH; ++v) own[v] = load<T>(z[i] + (first + v) * L);
            for (Index j = 0; j < count; ++j) UNROLL for (int v = 0; v < WIDTH; ++v) {
                    const V other = load<T>(z[j] + (first + v) * L);
                    pulls[v] += matrix[i * count + j] * (RADIAL ? own[v] - other : other);
                }
            UNROLL for (int v = 0; v < WIDTH; ++v) {
                store<T>(target + (first + v) * L, pulls[v], available - (first + v) * L);
                squares += pulls[v] * pulls[v];
            }
        });
        return squares;
    }
};
