// The fused step of the tiled algorithm: from products to t, the kernel, its sums and C, a row at a time.
#pragma once

#include <omp.h>

#include <optional>

#include "distances.h"
#include "mixture.h"

template <class T>
class TileStep {
public:
    TileStep(const Step& task, Index problem)
        : task(task),
          problem(problem),
          radial(task.problems.profile.radial),
          a(task.problems.set<T>(0, problem)),
          b(task.problems.set<T>(1, problem)),
          padded(round_up(b.count, PADDING)),
          margins(task.row_sums && !task.totals),
          channels(task.products || margins ? 1 : a.features),
          mixture(task.problems, problem),
          floor(task.harmless / mixture.largest_rate()),
          norms(padded, 0),
          totals(a.count),
          squares(a.count) {
        if (task.products)
            std::copy_n((const T*)task.right.norms + problem * b.count, b.count, norms.data());
        else
            columns.emplace(b);
        for (T norm : norms) largest_norm = std::max(largest_norm, norm == norm ? norm : T(INFINITY));
    }

    void run(int threads) {
        Buffer<double> column_sums(task.column_sums ? threads * channels * padded : 0, 0);
        in_team(a.count * b.count * 8, threads, [&] {
            Buffer<T> buffers(4 * padded, 0);
            T *t = &buffers[0], *values = t + padded, *slopes = values + padded, *spare = slopes + padded;
            Buffer<double> weights(padded, 0);
            task.weights.fill_row(problem, 0, a.count, b.count, weights.data());
#pragma omp for schedule(static) nowait
            for (Index i = 0; i < a.count; ++i) {
                task.products ? expand(i, t, spare) : subtract(i, t);
                std::fill(t + b.count, t + padded, t[b.count - 1]);
                mixture(t, b.count, values, task.row_sums && !margins ? slopes : nullptr);
                if (task.diagonal && !task.self_pairs && (task.totals || margins)) values[i] *= 0, slopes[i] *= 0;
                if (task.totals) {
                    if (!task.weights.uniform()) task.weights.fill_row(problem, i, a.count, b.count, weights.data());
                    totals[i] = weighted_sum(values, weights.data());
                }
                double* own = task.column_sums ? &column_sums[omp_get_thread_num() * channels * padded] : nullptr;
                if (margins) {
                    std::fill(values + b.count, values + padded, 0);
                    add_up(i, 0, values, own);
                } else if (task.row_sums) {
                    differentiate(i, t, slopes, weights.data(), spare, own);
                }
                if (task.target)
                    std::copy_n(task.totals ? slopes : values, b.count,
                                (T*)task.target + problem * task.problem_stride + i * task.row_stride);
            }
        });
        if (task.totals) {
            double &total = task.totals[problem] = 0, &square = task.totals[task.problems.count + problem] = 0;
            for (Index i = 0; i < a.count; ++i) total += totals[i], square += squares[i];
        }
        for (Index j = 0; task.column_sums && j < b.count; ++j)
            for (Index channel = 0; channel < channels; ++channel) {
                double sum = 0;
                for (int thread = 0; thread < threads; ++thread)
                    sum += column_sums[(thread * channels + channel) * padded + j];
                task.column_sums[(problem * b.count + j) * channels + channel] = task.products || margins ? sum : -sum;
            }
    }

private:
    using V = Vector<T>;
    using Wide = Vector<double>;
    static constexpr T NEGLIGIBLE = sizeof(T) == 4 ? 1e-30 : 1e-290;  // would lead to subnormal products

    const Step& task;
    const Index problem;
    const bool radial;
    const Rows<T> a, b;
    const Index padded;
    const bool margins;  // the sums of the rows and columns are of the values, not of C
    const Index channels;
    const Mixture<T> mixture;
    const T floor;
    Buffer<T> norms;  // of the columns
    T largest_norm = 0;
    std::vector<double> totals, squares;
    std::optional<Columns<T>> columns;

    T row_norm(Index i) const { return task.products ? ((const T*)task.left.norms)[problem * a.count + i] : 0; }

    void subtract(Index i, T* t) const {
        for (Index at = 0; at < b.count; at += LANES<T>) {
            V sum = {};
            for (Index feature = 0; feature < a.features; ++feature)
                sum += pair_term<true>(a[i][feature] - V{}, load<T>((*columns)[feature] + at));
            store<T>(t + at, sum);
        }
    }

    void expand(Index i, T* __restrict t, T* __restrict gathered) const {
        const Index row = problem * a.count + i, m = b.count, own = task.left.anchors ? task.left.anchors[row] : 0;
        const T* products = (const T*)task.products + row * m;
        const T* across = (const T*)task.left.row_offsets + row * task.anchors;
        const T* down = (const T*)task.right.column_offsets + (problem * task.anchors + own) * m;
        const T factor = radial ? -2 : 1, offset = task.right.anchors ? 0 : across[0];
        if (task.right.anchors) {
            const Index* anchors = task.right.anchors + problem * m;
            for (Index j = 0; j < m; ++j) gathered[j] = down[j] + across[anchors[j]];
            down = gathered;
        }
        for (Index j = 0; j < m; ++j) t[j] = down[j] + factor * products[j] + offset;
        if (!radial) return;

        // Comparisons with NaN are false, so rows whose norms overflow are taken directly too.
        const T near = task.near, norm = row_norm(i), least = floor;
        auto trusted = [&](auto found, auto other)
                           INLINE { return (found < least ? least : found) >= near * (norm + other); };
        std::fill(t + m, t + padded, INFINITY);
        if (task.diagonal) t[i] = INFINITY;
        const T safe = near * (norm + largest_norm);  // Most pairs are past this, which spares the finer test.
        for (Index at = 0; at < m; at += LANES<T>) {
            const V found = load<T>(t + at);
            if (all_lanes(found >= safe)) continue;
            store<T>(t + at, found < 0 ? 0 : found);
            if (all_lanes(trusted(found, load<T>(&norms[at])))) continue;
            for (Index j = at; j < std::min(at + LANES<T>, m); ++j)
                if (!trusted(t[j], norms[j])) t[j] = pair_distance(a[i], b[j], a.features);
        }
        if (task.diagonal) t[i] = std::isfinite(norm) ? 0 : pair_distance(a[i], a[i], a.features);
    }

    double weighted_sum(const T* values, const double* weights) const {
        Wide sums[4] = {};
        for (Index at = 0; at < b.count;)
            for (Index k = 0; k < 4; ++k, at += LANES<double>)
                sums[k] += load<double>(values + at) * load<double>(weights + at);
        return sum_lanes<double>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    // Turns the slopes into C, and adds C or its pulls to the sums of the row and of the columns.
    void differentiate(Index i, const T* t, T* slopes, const double* weights, T* pulls, double* column_sums) {
        if (!task.weights.uniform())
            for (Index j = 0; j < b.count; ++j) slopes[j] *= T(weights[j]);
        std::fill(slopes + b.count, slopes + padded, 0);
        const T norm = row_norm(i);
        V sizes = {};
        for (Index at = 0; at < b.count; at += LANES<T>) {
            const V found = radial ? load<T>(t + at) : V{};
            V slope = load<T>(slopes + at);
            if (radial) slope = found == 0 ? 0 : slope;  // Equal rows pull with exactly no force.
            slope = (slope < 0 ? -slope : slope) < NEGLIGIBLE ? 0 : slope;
            sizes += slope * (slope * (found + norm + load<T>(&norms[at])));
            store<T>(slopes + at, slope);
        }
        squares[i] = sum_lanes<T>(sizes);
        for (Index channel = 0; channel < channels; ++channel) {
            const T* terms = task.products ? slopes : pulls;
            for (Index at = 0; !task.products && at < padded; at += LANES<T>)
                store<T>(pulls + at, load<T>(slopes + at) * (a[i][channel] - load<T>((*columns)[channel] + at)));
            add_up(i, channel, terms, column_sums);
        }
    }

    void add_up(Index i, Index channel, const T* terms, double* column_sums) {
        if (column_sums) column_sums += channel * padded;
        Wide sums[4] = {};
        for (Index at = 0, count = b.count; at < count;)
            for (Index k = 0; k < 4; ++k, at += LANES<double>) {
                const Wide term = load<double>(terms + at);
                sums[k] += term;
                if (column_sums) store<double>(column_sums + at, load<double>(column_sums + at) + term);
            }
        task.row_sums[(problem * a.count + i) * channels + channel] =
            sum_lanes<double>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
};
