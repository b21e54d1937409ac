// CMMD in O(nD) when W is diagonal to within rounding, as it is for well-separated conditions.
#pragma once

#include "few_rows.h"

// False if the weights off the diagonal could show in the result.
inline bool paired(const PairSum& task, Index problem, int threads) {
    const Rows<float> a = task.problems.set<float>(0, problem), b = task.problems.set<float>(1, problem);
    const Weights& weights = task.weights[2];
    const Index n = a.count, features = a.features;
    double kept = 0, dropped = 0;
    for (Index i = 0; i < n; ++i) kept += std::abs(weights.entry(problem, i, i));
    std::vector<double> row(n + PADDING);
    for (Index i = 0; i < n; ++i) {
        weights.fill_row(problem, i, n, n, row.data());
        row[i] = 0;
        Vector<double> sum = {};
        for (Index j = 0; j < n; j += LANES<double>) {
            const Vector<double> weight = load<double>(&row[j]);
            sum += weight < 0 ? -weight : weight;
        }
        if (!((dropped += sum_lanes<double>(sum)) <= task.diagonal_mass * kept)) return false;
    }

    const Mixture<double> mixture(task.problems, problem);
    std::vector<double> t(n + PADDING), values(n + PADDING), pulls(n + PADDING);
    in_team(n * features, threads, [&] {
#pragma omp for schedule(static)
        for (Index i = 0; i < n; ++i) t[i] = pair_distance(a[i], b[i], features);
#pragma omp single
        mixture(t.data(), n, values.data(), pulls.data());
#pragma omp for schedule(static) nowait
        for (Index i = 0; i < n; ++i) {
            pulls[i] *= -4 * weights.entry(problem, i, i);
            for (int side = 0; side < 2; ++side) {
                if (!task.gradients[side]) continue;
                float* __restrict gradient = (float*)task.gradients[side] + (problem * n + i) * features;
                const float pull = side ? pulls[i] : -pulls[i], *from = a[i], *to = b[i];
                for (Index at = 0; at < features; ++at) gradient[at] = pull * (to[at] - from[at]);
            }
        }
    });
    double total = 0, squares = 0, strongest = 0;
    for (Index i = 0; i < n; ++i) {
        total += 2 * weights.entry(problem, i, i) * (task.problems.widths - values[i]);
        squares += pulls[i] * pulls[i] * t[i];
    }
    task.set_total(problem, total);
    if (out_of_range(*std::max_element(t.begin(), t.end())) || !std::isfinite(total)) return false;
    // No pair pulls harder than its weight times this, which bounds the gradient that was dropped.
    for (Index width = 0; width < task.problems.widths; ++width)
        strongest += 4 * std::sqrt(task.problems.rates[problem * task.problems.widths + width]) *
                     (1 + std::abs(task.problems.profile.exponent));
    return !(task.gradients[0] || task.gradients[1]) ||
           dropped * strongest <= task.diagonal_gradient * std::sqrt(squares);
}
