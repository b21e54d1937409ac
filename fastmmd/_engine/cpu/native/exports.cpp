// The functions that library.py loads. Each takes a struct of arguments.h, and returns `Status` bits.

#include "dependence.h"
#include "gram.h"
#include "ranks.h"
#include "small_sums.h"
#include "solve.h"

namespace {

// Waking the other threads costs as much as this many multiplications.
constexpr double LEAST_SHARED_WORK = 1 << 19;

template <class Call>
Call unpack(const char* bytes) {
    Call call;
    std::memcpy(&call, bytes, sizeof call);
    return call;
}

// Calls solve(team, start, stop) for ranges of the problems: many ranges side by side, each of whole groups and a fair
// amount of work. A `group` of 0 lets a few problems have all threads instead.
template <class Solve>
int each_range(Index batch, double work, Index group, int threads, Solve solve) {
    Signals signals;
    Team team(signals, batch * work < LEAST_SHARED_WORK ? 1 : threads);
    std::atomic<int> status{0};
    team.lead([&] {
        if (batch < 2 * team.threads && !group) return void(status = solve(team, 0, batch));
        group = std::max<Index>(group, 1);
        const Index groups =
            std::clamp<Index>(4 * LEAST_SHARED_WORK / work / group, 1, ceil_div(batch, 4 * team.threads * group));
        team.for_ranges(batch, groups * group, [&](Index start, Index stop) {
            Team alone(signals, 1);
            status |= solve(alone, start, stop);
        });
    });
    return status | (signals.out_of_memory ? NO_MEMORY : 0);
}

// Calls solve(team, problem).
template <class Solve>
int each_problem(Index batch, double work, int threads, Solve solve) {
    return each_range(batch, work, 0, threads, [&](Team& team, Index start, Index stop) {
        int status = 0;
        for (Index problem = start; problem < stop; ++problem) status |= solve(team, problem);
        return status;
    });
}

int sum_pairs(Team& team, const PairSumCall& call, Index problem) {
    if (is_settled_first(call.sets, problem)) {
        Scratch scratch;
        PairSumCall settled = call;
        const double divisor = settled_divisor(team, call.sets, problem);
        settled.sets.rates = {divided_rates(call.sets, problem, divisor, scratch.take<double>(call.sets.bandwidths)), 0};
        settled.sets.rule = GIVEN;
        return sum_pairs(team, settled, problem);
    }
    if (take_shortcut(team, call, problem)) return USED_SHORTCUT;
    return cheapest_first(
        call.sets, [&](auto zero, bool clustered) { return PairSum<decltype(zero)>(team, call, problem, clustered).run(); });
}

void prefer_large_pages_for_gradients(const PairSumCall& call) {
    const Sets& sets = call.sets;
    for (int side : {0, 1})
        prefer_large_pages(call.gradients[side], sets.batch * sets.rows[side] * sets.features * sets.item_bytes());
}

int sum_batch(const PairSumCall& call, int threads) {
    const Sets& sets = call.sets;
    prefer_large_pages_for_gradients(call);
    const double pass = 8. * sets.total_rows() * (sets.features + 4), work = work_of(sets) + pass;
    auto in_lanes = [&](double work, auto in_float32, auto in_float64) {
        return each_range(sets.batch, work, LANES<float>, threads, [&](Team&, Index start, Index stop) {
            return (sets.float64 ? in_float64 : in_float32)(call, start, stop), USED_LANES | USED_SHORTCUT;
        });
    };
    if (is_linear_mmd(call) && suits_linear_lanes(sets))
        return in_lanes(pass, linear_mmd_in_lanes<float>, linear_mmd_in_lanes<double>);
    if (is_linear_mmd(call))
        return each_problem(sets.batch, pass, threads, [&](Team& team, Index problem) {
            return (sets.float64 ? linear_mmd<double> : linear_mmd<float>)(team, call, problem), USED_SHORTCUT;
        });
    if (suits_ranks(call)) return in_lanes(work / 4, sum_by_ranks<float>, sum_by_ranks<double>);
    if (suits_small_sums(call))
        return each_range(
            sets.batch, work, SmallSums<float>::group_size(sets), threads,
            [&](Team& alone, Index start, Index stop) { return USED_LANES | sum_small_problems(alone, call, start, stop); });
    return each_problem(sets.batch, work, threads, [&](Team& team, Index problem) { return sum_pairs(team, call, problem); });
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) int

EXPORT fastmmd_digest() { return SOURCE_DIGEST; }

EXPORT fastmmd_configure(const char* bytes, int) {
    host = unpack<Host>(bytes);
    tolerances = unpack<Tolerances>(bytes + sizeof host);
    return 0;
}

EXPORT fastmmd_pair_sum(const char* bytes, int threads) { return sum_batch(unpack<PairSumCall>(bytes), threads); }

// One problem, from its conditions to its loss.
EXPORT fastmmd_conditioned(const char* bytes, int threads) {
    const auto call = unpack<ConditionedCall>(bytes);
    const Index n = call.conditions.rows[0];
    prefer_large_pages_for_gradients(call.sum);
    const double work = work_of(call.conditions) + 2. * n * n * n + work_of(call.sum.sets);
    return each_problem(1, work, threads, [&](Team& team, Index) -> int {
        Scratch scratch;
        double *gram = scratch.take<double>(n * n), *weights = scratch.take<double>(n * n);
        cheapest_first(call.conditions, [&](auto, bool clustered) {
            return write_matrix<double, double>(team, {call.conditions, (char*)gram}, 0, clustered);
        });
        if (!ridge_solve(team, gram, n, *call.ridge.data, nullptr, n, weights)) return SINGULAR;
        PairSumCall solved = call.sum;
        for (Weights& block : solved.weights) block = {nullptr, nullptr, nullptr, nullptr, (char*)weights, 0, n, 1, true};
        return sum_pairs(team, solved, 0);
    });
}

EXPORT fastmmd_matrix(const char* bytes, int threads) {
    const auto call = unpack<MatrixCall>(bytes);
    for (char* result : {call.values, call.distances})
        prefer_large_pages(result, call.sets.batch * call.sets.rows[0] * call.sets.rows[1] * call.sets.item_bytes());
    return each_problem(call.sets.batch, work_of(call.sets), threads, [&](Team& team, Index problem) {
        return cheapest_first(call.sets, [&](auto zero, bool clustered) {
            return call.sets.float64 ? write_matrix<double, double>(team, call, problem, clustered)
                                     : write_matrix<decltype(zero), float>(team, call, problem, clustered);
        });
    });
}

EXPORT fastmmd_product(const char* bytes, int threads) {
    const auto call = unpack<ProductCall>(bytes);
    const Sets& sets = call.sets;
    const double work = work_of(sets) + 1. * sets.rows[0] * sets.rows[1] * call.width;
    return each_problem(sets.batch, work, threads, [&](Team& team, Index problem) {
        return cheapest_first(sets, [&](auto zero, bool clustered) {
            return sets.float64 ? write_product<double, double>(team, call, problem, clustered)
                                : write_product<decltype(zero), float>(team, call, problem, clustered);
        });
    });
}

EXPORT fastmmd_margins(const char* bytes, int threads) {
    const auto call = unpack<MarginsCall>(bytes);
    return each_problem(call.sets.batch, work_of(call.sets), threads, [&](Team& team, Index problem) {
        return cheapest_first(
            call.sets, [&](auto zero, bool clustered) { return write_margins<decltype(zero)>(team, call, problem, clustered); });
    });
}

EXPORT fastmmd_rates(const char* bytes, int threads) {
    const auto sets = unpack<Sets>(bytes);
    return each_problem(sets.batch, work_of(sets), threads, [&](Team& team, Index problem) {
        if (!is_settled_first(sets, problem)) return write_rates(team, sets, problem);
        divided_rates(sets, problem, settled_divisor(team, sets, problem));
        return 0;
    });
}

EXPORT fastmmd_dependence(const char* bytes, int threads) {
    const auto call = unpack<DependenceCall>(bytes);
    const Sets& x = call.sides[0];
    return each_problem(x.batch, work_of(x) + work_of(call.sides[1]), threads, [&](Team& team, Index problem) -> int {
        if (suits_covariances(call) && (x.float64 ? by_covariances<double> : by_covariances<float>)(team, call, problem))
            return USED_SHORTCUT;
        return cheapest_first(
            x, [&](auto zero, bool clustered) { return DependenceSweep<decltype(zero)>(team, call, problem, clustered).run(); });
    });
}

EXPORT fastmmd_solve(const char* bytes, int threads) {
    const auto call = unpack<SolveCall>(bytes);
    prefer_large_pages(call.result, call.batch * call.n * call.width * 8);
    const Index n = call.n, size = n * call.width;
    return each_problem(call.batch, 4. * n * size, threads, [&](Team& team, Index problem) {
        double* rhs = call.rhs ? call.rhs + problem * size : nullptr;
        return ridge_solve(team, call.grams + problem * n * n, n, *call.ridge.of(problem), rhs, call.width,
                           call.result + problem * size)
                   ? 0
                   : SINGULAR;
    });
}

EXPORT fastmmd_multiply(const char* bytes, int threads) {
    const auto call = unpack<MultiplyCall>(bytes);
    return each_problem(call.batch, 1. * call.rows * call.columns * call.depth, threads, [&](Team& team, Index problem) {
        auto run = [&](auto zero) {
            using T = decltype(zero);
            auto factor = [&](char* data, const Index* strides) {
                return Matrix<T>{(T*)data + problem * strides[0], strides[1], strides[2]};
            };
            multiply<T>(team, factor(call.left, call.left_strides), factor(call.right, call.right_strides), call.rows,
                        call.columns, call.depth, {(T*)call.result + problem * call.rows * call.columns, call.columns});
        };
        call.float64 ? run(0.0) : run(0.0f);
        return 0;
    });
}
