// The pair sum of one small problem, and its gradient. T is the arithmetic's type, and Stored the inputs'.
#pragma once

#include <cmath>
#include <vector>

#include "distances.h"
#include "mixture.h"

template <class Stored>
struct PairSum {
    Rows<Stored> sets[2];
    bool blocks[3];            // aa, bb, ab
    const Stored* weights[3];  // null for all ones
    const double* scales;
    Mixture mixture;  // its factors are the slopes
    bool self_pairs;
    double* sums;
    Stored* gradients[2];  // null unless wanted
    int threads;
};

// Both sets are pooled, a's rows first. With C = 2 · scale · w · Σ slope · k, made symmetric,
// row i has the gradient Σ_j C_ij (z_j − z_i).
template <class T, class Stored>
class FewRows {
public:
    explicit FewRows(const PairSum<Stored>& task)
        : task(task),
          first{0, task.sets[0].count},
          total(first[1] + task.sets[1].count),
          features(task.sets[0].features),
          threads(threads_for(total * total * (features + 32), task.threads)),
          distances(total * total),
          coefficients(total * total),
          reach(total) {}

    // False if float32 was not enough: it overflowed, or left under `least_share` of a gradient's terms.
    bool run(double least_share) {
#pragma omp parallel num_threads(threads)
        for (int block = 0; block < 3; ++block)
            if (task.blocks[block])
                add_distances<T>(task.sets[LEFT[block]], task.sets[RIGHT[block]], block != AB,
                                 &distances[first[LEFT[block]] * total + first[RIGHT[block]]], total);
        for (int block = 0; block < 3; ++block) task.sums[block] = task.blocks[block] ? weigh(block) : 0;
        if (SINGLE && overflowed) return false;
        for (int side = 0; side < 2; ++side) {
            if (!task.gradients[side]) continue;
            if (SINGLE && !(1e-15 < largest && largest < 1e15)) return false;
            pull(side);
            if (SINGLE && cancelled(side, least_share)) return false;
        }
        return true;
    }

private:
    static constexpr bool SINGLE = sizeof(T) == 4;
    static constexpr int AB = 2, LEFT[3] = {0, 1, 0}, RIGHT[3] = {0, 1, 1};
    static constexpr double NEGLIGIBLE = SINGLE ? 1e-30 : 1e-290;  // would lead to subnormal products

    const PairSum<Stored>& task;
    const Index first[2], total, features;
    const int threads;
    std::vector<double> distances;  // on and above the diagonal
    std::vector<T> coefficients;
    std::vector<double> reach;  // Σ_j |C_ij| d_ij: the size of the terms of a row's gradient
    double largest = 0;         // coefficient
    bool overflowed = false;

    double weigh(int block) {
        const Index rows = task.sets[LEFT[block]].count, columns = task.sets[RIGHT[block]].count;
        const Stored* given = task.weights[block];
        std::vector<double> weights(columns), terms(columns);
        double sum = 0;
        for (Index i = 0; i < rows; ++i) {
            // In a symmetric block, one entry stands for both orders of a pair.
            const Index skipped = block == AB ? 0 : i, count = columns - skipped;
            for (Index j = skipped; j < columns; ++j) {
                const double weight = given ? given[i * columns + j] : 1;
                weights[j - skipped] = block == AB ? weight
                                       : i == j    ? weight * task.self_pairs
                                                   : weight + (given ? given[j * columns + i] : 1);
            }
            const Index row = first[LEFT[block]] + i, column = first[RIGHT[block]] + skipped;
            const double* squares = &distances[row * total + column];
            for (Index j = 0; j < count; ++j) overflowed |= std::isinf(terms[j] = squares[j]);
            sum += weigh_row(task.mixture, terms.data(), weights.data(), count);
            if (task.gradients[LEFT[block]] || task.gradients[RIGHT[block]])
                for (Index j = 0; j < count; ++j)
                    if (squares[j] != 0) couple(row, column + j, 2 * task.scales[block] * terms[j], squares[j]);
        }
        return sum;
    }

    void couple(Index i, Index j, double coefficient, double square) {
        const double size = std::abs(coefficient);
        coefficients[i * total + j] = coefficients[j * total + i] = size < NEGLIGIBLE ? 0 : coefficient;
        if constexpr (SINGLE) {
            const double term = size * std::sqrt(float(square));
            reach[i] += term, reach[j] += term;
            largest = std::max(largest, size);
        }
    }

    void pull(int side) {
        constexpr Index ROWS = REGISTERS == 32 ? 4 : 3, WIDTH = REGISTERS == 32 ? 3 : 2;
        const Index count = task.sets[side].count;
#pragma omp parallel num_threads(threads)
        {
            // A copy of a few features of every row stays in cache, whatever the rows' stride.
            std::vector<Vector<T>> strip(total * WIDTH);
#pragma omp for schedule(static)
            for (Index start = 0; start < features; start += WIDTH * LANES<T>) {
                for (Index j = 0; j < total; ++j) {
                    const Stored* source = j < first[1] ? task.sets[0][j] : task.sets[1][j - first[1]];
                    for (Index k = 0, at = start; k < WIDTH; ++k, at += LANES<T>)
                        strip[j * WIDTH + k] = load<T>(source + at, features - at);
                }
                for (Index row = 0; row < count; row += ROWS) {
                    Vector<T> own[ROWS][WIDTH], sums[ROWS][WIDTH] = {};
                    const T* couplings[ROWS];
                    for (Index i = 0; i < ROWS; ++i) {
                        const Index pooled = first[side] + std::min(row + i, count - 1);
                        couplings[i] = &coefficients[pooled * total];
                        for (Index k = 0; k < WIDTH; ++k) own[i][k] = strip[pooled * WIDTH + k];
                    }
                    for (Index j = 0; j < total; ++j)
                        for (Index i = 0; i < ROWS; ++i)
                            for (Index k = 0; k < WIDTH; ++k)
                                sums[i][k] += couplings[i][j] * (strip[j * WIDTH + k] - own[i][k]);
                    for (Index i = 0; i < ROWS; ++i)
                        for (Index k = 0, at = start; k < WIDTH; ++k, at += LANES<T>)
                            if (row + i < count)
                                store<T>(task.gradients[side] + (row + i) * features + at, sums[i][k], features - at);
                }
            }
        }
    }

    bool cancelled(int side, double least_share) const {
        const Index count = task.sets[side].count;
        double missing = 0;
        for (Index i = first[side]; i < first[side] + count; ++i) missing += reach[i] * reach[i];
        missing *= least_share * least_share;
        for (Index at = 0; at < count * features && missing >= 0; ++at)
            missing -= double(task.gradients[side][at]) * task.gradients[side][at];
        return !(missing < 0);
    }
};
