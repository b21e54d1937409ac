// The functions that __init__.py calls. Arrays are contiguous, and no result depends on `threads`.

#include "few_rows.h"
#include "solve.h"
#include "tiles.h"

namespace {

template <class Stored>
int pair_sum(const PairSum<Stored>& task, bool single, double least_share) {
    if constexpr (sizeof(Stored) == 4)
        if (single && FewRows<float, Stored>(task).run(least_share)) return 32;
    FewRows<double, Stored>(task).run(0);
    return 64;
}

template <class Stored>
void gram(Rows<Stored> a, Rows<Stored> b, bool symmetric, bool single, Mixture mixture, Stored* out, int threads) {
    std::vector<double> values(a.count * b.count);
#pragma omp parallel num_threads(threads_for(a.count * b.count * (a.features + 32), threads))
    {
        const auto add = single ? add_distances<Stored, Stored> : add_distances<double, Stored>;
        add(a, b, symmetric, values.data(), b.count);
#pragma omp barrier
#pragma omp for schedule(static, 4)
        for (Index i = 0; i < a.count; ++i) {
            const Index skipped = symmetric ? i : 0;
            apply_kernel(mixture, &values[i * b.count + skipped], b.count - skipped);
        }
    }
    for (Index i = 0; i < a.count; ++i)
        for (Index j = 0; j < b.count; ++j)
            out[i * b.count + j] = values[symmetric && j < i ? j * b.count + i : i * b.count + j];
}

}  // namespace

extern "C" {

// Returns the bits of the arithmetic that gave the result. Bit k of `blocks` selects block k.
int fastmmd_pair_sum(bool wide, const void* a, const void* b, Index n, Index m, Index features, int blocks,
                     const void* w_aa, const void* w_bb, const void* w_ab, const double* scales,
                     const double* gammas, const double* slopes, Index bandwidths, bool self_pairs, bool single,
                     double least_share, double* sums, void* grad_a, void* grad_b, int threads) {
    auto run = [&](auto zero) {
        using S = decltype(zero);
        const PairSum<S> task = {{{(const S*)a, n, features}, {(const S*)b, m, features}},
                                 {bool(blocks & 1), bool(blocks & 2), bool(blocks & 4)},
                                 {(const S*)w_aa, (const S*)w_bb, (const S*)w_ab},
                                 scales,
                                 {gammas, slopes, bandwidths},
                                 self_pairs,
                                 sums,
                                 {(S*)grad_a, (S*)grad_b},
                                 threads};
        return pair_sum(task, single, least_share);
    };
    return wide ? run(0.0) : run(0.0f);
}

void fastmmd_gram(bool wide, const void* a, const void* b, Index n, Index m, Index features, const double* gammas,
                  Index bandwidths, bool single, void* out, int threads) {
    auto run = [&](auto zero) {
        using S = decltype(zero);
        gram<S>({(const S*)a, n, features}, {(const S*)(b ? b : a), m, features}, !b, single,
                {gammas, nullptr, bandwidths}, (S*)out, threads);
    };
    wide ? run(0.0) : run(0.0f);
}

// With norms, the tile holds products and b its rows; without, b is transposed. `bounds` takes low, high and near.
void fastmmd_distance_tile(float* tile, const float* a, const float* b, const float* a_norms, const float* b_norms,
                           Index n, Index m, Index features, bool diagonal, double near_share, Index most_near,
                           double* bounds, int threads) {
    const Bounds found = a_norms ? expand(tile, {a, n, features}, {b, m, features}, a_norms, b_norms, diagonal,
                                          near_share, most_near, threads)
                                 : subtract(tile, {a, n, features}, b, m, diagonal, threads);
    bounds[0] = found.low, bounds[1] = found.high, bounds[2] = found.near;
}

// Returns Σ w · k over a tile of distances. Given factors, the tile is overwritten with w · Σ factor · k.
double fastmmd_weigh_tile(float* tile, const float* weights, Index rows, Index columns, const double* gammas,
                          const double* factors, Index bandwidths, int threads) {
    std::vector<double> sums(rows);
#pragma omp parallel for schedule(static) num_threads(threads_for(rows * columns * 32, threads))
    for (Index i = 0; i < rows; ++i)
        sums[i] = weigh_row({gammas, factors, bandwidths}, tile + i * columns,
                            weights ? weights + i * columns : nullptr, columns);
    double total = 0;
    for (double sum : sums) total += sum;
    return total;
}

void fastmmd_ridge_solve(const double* y, const double* rhs, Index systems, Index rows, Index features, Index width,
                         const double* gammas, Index bandwidths, double ridge, double* out, int threads) {
#pragma omp parallel for schedule(static) num_threads(systems > 1 ? threads : 1)
    for (Index at = 0; at < systems; ++at)
        ridge_solve({y + at * rows * features, rows, features}, {gammas + at * bandwidths, nullptr, bandwidths},
                    ridge, rhs ? rhs + at * rows * width : nullptr, width, out + at * rows * width);
}
}
