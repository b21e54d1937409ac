// One small problem in one call. T is the type of the loops over features, and Stored that of the inputs.
// The kernel itself is evaluated in float64.
#pragma once

#include "distances.h"
#include "mixture.h"

// Whether float32 sums may have overflowed, or lost everything.
inline bool out_of_range(double largest) { return !(1e-25 < largest && largest < 1e30); }

// Both sets are pooled, a's rows first. With C = scale · w · F′, made symmetric, row i has the gradient
// 2 Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j for a kernel of the dot product.
template <class T, class Stored>
class FewRows {
public:
    FewRows(const PairSum& task, Index problem, int threads)
        : task(task),
          problem(problem),
          threads(threads),
          radial(task.problems.profile.radial),
          sets{task.problems.set<Stored>(0, problem), task.problems.set<Stored>(1, problem)},
          first{0, sets[0].count},
          total(first[1] + (task.scales[1] || task.scales[AB] ? sets[1].count : 0)),
          features(sets[0].features),
          mixture(task.problems, problem),
          coefficients(task.gradients[0] || task.gradients[1] ? total * stride() : 0) {}

    // False if float32 was not enough.
    bool run() {
        std::vector<Arguments> blocks;
        for (int block = 0; block < 3; ++block)
            blocks.emplace_back(task.scales[block] ? sets[LEFT[block]].count : 0, sets[RIGHT[block]].count);
        std::vector<RowSums> rows(3 * total);
        in_team(total * total * (features + 32) / 4, threads, [&] {
            for (int block = 0; block < 3; ++block)
                if (task.scales[block])
                    blocks[block].fill<T>(sets[LEFT[block]], sets[RIGHT[block]], radial, block != AB);
#pragma omp barrier
            for (int block = 0; block < 3; ++block)
                if (task.scales[block]) weigh(block, blocks[block], &rows[block * total]);
        });
        double sums[3] = {}, squares[3] = {}, largest = 0;
        for (Index at = 0; at < 3 * total; ++at) {
            sums[at / total] += rows[at].value, squares[at / total] += rows[at].squares;
            largest = std::max(largest, rows[at].largest);
        }
        task.set_total(problem, task.scales[0] * sums[0] + task.scales[1] * sums[1] + task.scales[AB] * sums[AB]);
        if (SINGLE && out_of_range(largest)) return false;
        for (int side = 0; side < 2; ++side) {
            if (!task.gradients[side]) continue;
            Stored* gradient = (Stored*)task.gradients[side] + problem * sets[side].count * features;
            radial ? pull<true>(side, gradient) : pull<false>(side, gradient);
            const double terms = 2 * squares[side] + squares[AB];
            if (SINGLE && (out_of_range(std::sqrt(terms / largest)) || cancelled(side, gradient, terms))) return false;
        }
        return true;
    }

private:
    static constexpr bool SINGLE = sizeof(T) == 4;
    static constexpr int AB = 2, LEFT[3] = {0, 1, 0}, RIGHT[3] = {0, 1, 1};
    struct RowSums {
        double value = 0, squares = 0, largest = 0;  // Σ w F, Σ C² t and the largest t
    };

    const PairSum& task;
    const Index problem;
    const int threads;
    const bool radial;
    const Rows<Stored> sets[2];
    const Index first[2], total, features;
    const Mixture<double> mixture;
    Buffer<T> coefficients;

    // A power of two would put a column into one line of the cache.
    Index stride() const { return round_up(total, 16) | 16; }

    void weigh(int block, const Arguments& arguments, RowSums* found) {
        using V = Vector<double>;
        const Index n = sets[LEFT[block]].count, m = sets[RIGHT[block]].count, padded = round_up(m, 8) + PADDING;
        const Weights& given = task.weights[block];
        const bool differentiate = task.gradients[LEFT[block]] || task.gradients[RIGHT[block]];
        const double factor = task.scales[block] * (radial ? 2 : 1);
        Buffer<double> buffers(4 * padded, 0);
        double *row_weights = &buffers[0], *t = row_weights + padded, *values = t + padded, *slopes = values + padded;
#pragma omp for schedule(static, 16) nowait
        for (Index i = 0; i < n; ++i) {
            // In a symmetric block, one entry stands for both orders of a pair.
            const Index skipped = block == AB ? 0 : i, count = m - skipped;
            given.fill_row(problem, i, n, m, row_weights);
            double* weights = row_weights + skipped;
            if (block != AB) {
                weights[0] *= task.self_pairs;
                if (given.matrix)
                    for (Index j = 1; j < count; ++j) weights[j] += given.entry(problem, i + j, i);
                else
                    for (Index j = 1; j < count; ++j) weights[j] *= 2;
            }
            arguments.copy_row(i, skipped, t);
            mixture(t, count, values, slopes);
            V sum = {}, squares = {}, largest = {};
            for (Index j = 0; j < count; j += LANES<double>) {
                const V weight = load<double>(weights + j), square = load<double>(t + j);
                V slope = factor * weight * load<double>(slopes + j);
                if (radial) slope = square == 0 ? 0 : slope;  // Equal rows pull with exactly no force.
                sum += weight * load<double>(values + j), squares += slope * slope * square;
                largest = square > largest ? square : largest;
                store<double>(slopes + j, slope);
            }
            found[i] = {sum_lanes<double>(sum), sum_lanes<double>(squares),
                        fold_lanes<double>(largest, [](auto x, auto y) { return x > y ? x : y; })};
            if (!differentiate) continue;
            if (block != AB) slopes[0] *= 2;
            const Index row = first[LEFT[block]] + i, column = first[RIGHT[block]] + skipped;
            if (task.gradients[LEFT[block]]) std::copy_n(slopes, count, &coefficients[row * stride() + column]);
            if (task.gradients[RIGHT[block]])
                for (Index j = 0; j < count; ++j) coefficients[(column + j) * stride() + row] = slopes[j];
        }
    }

    // The rows that pull on a side. The sets take turns, so that their pulls cancel before the total grows.
    std::vector<Index> partners(int side) const {
        const Index n = task.scales[side ? AB : 0] ? first[1] : 0,
                    m = task.scales[side ? 1 : AB] ? total - first[1] : 0;
        std::vector<Index> order;
        order.reserve(n + m);
        for (Index i = 0, j = 0; i < n || j < m;)
            order.push_back(j == m || (i < n && i * m <= j * n) ? i++ : first[1] + j++);
        return order;
    }

    template <bool RADIAL>
    void pull(int side, Stored* gradient) const {
        constexpr Index ROWS = REGISTERS == 32 ? 4 : 3, WIDTH = REGISTERS == 32 ? 3 : 2, STEP = WIDTH * LANES<T>;
        const std::vector<Index> order = partners(side);
        const Index count = sets[side].count, others = order.size();
        const Index strips = round_up(features, STEP) / STEP, groups = round_up(count, ROWS) / ROWS;
        Buffer<T> couplings(groups * ROWS * others);  // in the order of their use
        in_team(count * others * std::max(features, STEP) / 16, threads, [&] {
#pragma omp for schedule(static)
            for (Index row = 0; row < count; row += ROWS) {
                const T* rows[ROWS];
                for (Index i = 0; i < ROWS; ++i)
                    rows[i] = &coefficients[(first[side] + std::min(row + i, count - 1)) * stride()];
                for (Index j = 0; j < others; ++j)
                    for (Index i = 0; i < ROWS; ++i) couplings[row * others + j * ROWS + i] = rows[i][order[j]];
            }
            // A copy of a few features of every row stays in cache, whatever the rows' stride.
            std::vector<Vector<T>> strip(others * WIDTH);
            Index copied = -1;
#pragma omp for collapse(2) schedule(static) nowait
            for (Index part = 0; part < strips; ++part) {
                for (Index group = 0; group < groups; ++group) {
                    const Index start = part * STEP, row = group * ROWS;
                    for (Index j = 0; copied != part && j < others; ++j) {
                        const Stored* source = order[j] < first[1] ? sets[0][order[j]] : sets[1][order[j] - first[1]];
                        for (Index k = 0, at = start; k < WIDTH; ++k, at += LANES<T>)
                            strip[j * WIDTH + k] = load<T>(source + at, features - at);
                    }
                    copied = part;
                    Vector<T> own[ROWS][WIDTH], sums[ROWS][WIDTH] = {};
                    for (Index i = 0; i < ROWS; ++i)
                        for (Index k = 0, at = start; k < WIDTH; ++k, at += LANES<T>)
                            own[i][k] = load<T>(sets[side][row + i] + at, features - at);
                    const T* coupling = &couplings[row * others];
                    for (Index j = 0; j < others; ++j)
                        for (Index i = 0; i < ROWS; ++i)
                            for (Index k = 0; k < WIDTH; ++k)
                                sums[i][k] += coupling[j * ROWS + i] *
                                              (RADIAL ? own[i][k] - strip[j * WIDTH + k] : strip[j * WIDTH + k]);
                    for (Index i = 0; i < ROWS; ++i)
                        for (Index k = 0, at = start; k < WIDTH; ++k, at += LANES<T>)
                            if (row + i < count)
                                store<T>(gradient + (row + i) * features + at, sums[i][k], features - at);
                }
            }
        });
    }

    bool cancelled(int side, const Stored* gradient, double terms) const {
        double missing = terms * task.least_share * task.least_share;
        for (Index at = 0; at < sets[side].count * features && missing >= 0; ++at)
            missing -= double(gradient[at]) * gradient[at];
        return !(missing < 0);
    }
};

// False if float32 was not enough.
template <class T, class Stored>
bool small_matrix(const Matrix& task, Index problem, int threads) {
    const Rows<Stored> a = task.problems.set<Stored>(0, problem), b = task.problems.set<Stored>(1, problem);
    const Mixture<double> mixture(task.problems, problem);
    Stored* result = (Stored*)task.result + problem * a.count * b.count;
    Arguments arguments(a.count, b.count);
    std::vector<double> largest(a.count);
    in_team(a.count * b.count * (a.features + 32), threads, [&] {
        arguments.fill<T>(a, b, task.problems.profile.radial, task.symmetric);
        Buffer<double> t(b.count + PADDING), values(t.size());
#pragma omp barrier
#pragma omp for schedule(static, 8) nowait
        for (Index i = 0; i < a.count; ++i) {
            const Index skipped = task.symmetric ? i : 0;
            if (sizeof(T) == 4) largest[i] = *std::max_element(arguments[i] + skipped, arguments[i] + b.count);
            arguments.copy_row(i, skipped, t.data());
            mixture(t.data(), b.count - skipped, values.data(), nullptr);
            std::copy_n(values.data(), b.count - skipped, result + i * b.count + skipped);
        }
    });
    for (Index i = 0; task.symmetric && i < a.count; ++i)
        for (Index j = 0; j < i; ++j) result[i * b.count + j] = result[j * b.count + i];
    return sizeof(T) == 8 || !out_of_range(*std::max_element(largest.begin(), largest.end()));
}
