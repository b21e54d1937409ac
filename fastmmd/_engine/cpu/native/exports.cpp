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

// Calls solve(team, problem): many problems side by side, and a few each with all threads.
template <class Solve>
int each_problem(Index batch, double work, int threads, Solve solve) {
    Signals signals;
    Team team(signals, batch * work < LEAST_SHARED_WORK ? 1 : threads);
    std::atomic<int> status{0};
    team.lead([&] {
        if (batch < 2 * team.threads)
            for (Index problem = 0; problem < batch; ++problem) status |= solve(team, problem);
        else
            team.for_each(batch, [&](Index problem) {
                Team alone(signals, 1);
                status |= solve(alone, problem);
            });
    });
    return status | (signals.out_of_memory ? NO_MEMORY : 0);
}

// Calls solve(alone, start, stop) for ranges of small problems, each of whole groups and a fair amount of work.
template <class Solve>
int each_range(const Sets& sets, Index group, int threads, Solve solve) {
    const double work = work_of(sets) + 64 * sets.total_rows();
    const Index step = group * std::clamp<Index>(4 * LEAST_SHARED_WORK / work / group, 1, ceil_div(sets.batch, 8 * group));
    Signals signals;
    Team team(signals, sets.batch * work < LEAST_SHARED_WORK ? 1 : threads);
    std::atomic<int> status{USED_LANES};
    team.lead([&] {
        team.for_ranges(sets.batch, step, [&](Index start, Index stop) {
            Team alone(signals, 1);
            status |= solve(alone, start, stop);
        });
    });
    return status | (signals.out_of_memory ? NO_MEMORY : 0);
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

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) int

EXPORT fastmmd_digest() { return SOURCE_DIGEST; }

EXPORT fastmmd_configure(const char* bytes, int) {
    host = unpack<Host>(bytes);
    tolerances = unpack<Tolerances>(bytes + sizeof host);
    return 0;
}

EXPORT fastmmd_pair_sum(const char* bytes, int threads) {
    const auto call = unpack<PairSumCall>(bytes);
    for (int side : {0, 1})
        prefer_large_pages(call.gradients[side],
                           call.sets.batch * call.sets.rows[side] * call.sets.features * call.sets.item_bytes());
    if (suits_ranks(call))
        return each_range(call.sets, LANES<float>, threads, [&](Team&, Index start, Index stop) {
            return (call.sets.float64 ? sum_by_ranks<double> : sum_by_ranks<float>)(call, start, stop), USED_SHORTCUT;
        });
    if (suits_small_sums(call))
        return each_range(call.sets, SmallSums<float>::group_size(call.sets), threads,
                          [&](Team& alone, Index start, Index stop) { return sum_small_problems(alone, call, start, stop); });
    return each_problem(call.sets.batch, work_of(call.sets), threads,
                        [&](Team& team, Index problem) { return sum_pairs(team, call, problem); });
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
            x, [&](auto zero, bool clustered) { return sweep_dependence<decltype(zero)>(team, call, problem, clustered); });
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
