// The functions that routes.py calls.

#include <atomic>

#include "paired.h"
#include "solve.h"
#include "step.h"

namespace {

template <class Task>
Task unpack(const char* bytes) {
    Task task;
    std::memcpy(&task, bytes, sizeof task);
    return task;
}

// Tries float32 where the task allows it, and returns the most bits of arithmetic that a problem took.
template <class Task, class Attempt>
int narrowest_first(const Task& task, int threads, Attempt attempt) {
    const Problems& problems = task.problems;
    std::atomic<int> bits = 32;
    each_problem(problems.count, threads, [&](Index problem, int team) {
        // Dot products of rows far from the origin cancel, and this route does not centre them.
        if (!problems.float64 && task.float32 && problems.profile.radial && attempt(0.0f, 0.0f, problem, team)) return;
        problems.float64 ? attempt(0.0, 0.0, problem, team) : attempt(0.0, 0.0f, problem, team);
        bits = 64;
    });
    return bits;
}

}  // namespace

extern "C" {

int fastmmd_pair_sum(const char* bytes, int threads) {
    const auto task = unpack<PairSum>(bytes);
    return narrowest_first(task, threads, [&](auto arithmetic, auto stored, Index problem, int team) {
        return FewRows<decltype(arithmetic), decltype(stored)>(task, problem, team).run();
    });
}

int fastmmd_matrix(const char* bytes, int threads) {
    const auto task = unpack<Matrix>(bytes);
    return narrowest_first(task, threads, [&](auto arithmetic, auto stored, Index problem, int team) {
        return small_matrix<decltype(arithmetic), decltype(stored)>(task, problem, team);
    });
}

int fastmmd_paired(const char* bytes, int threads) {
    const auto task = unpack<PairSum>(bytes);
    std::atomic<bool> done = true;
    each_problem(task.problems.count, threads, [&](Index problem, int team) {
        if (done && !paired(task, problem, team)) done = false;
    });
    return done;
}

int fastmmd_step(const char* bytes, int threads) {
    const auto task = unpack<Step>(bytes);
    each_problem(task.problems.count, threads, [&](Index problem, int team) {
        task.problems.float64 ? TileStep<double>(task, problem).run(team) : TileStep<float>(task, problem).run(team);
    });
    return task.problems.float64 ? 64 : 32;
}

int fastmmd_solve(const char* bytes, int threads) {
    const auto task = unpack<Solve>(bytes);
    each_problem(task.count, threads, [&](Index at, int) {
        const Index start = at * task.n * task.width;
        ridge_solve(task.grams + at * task.n * task.n, task.n, task.ridge, task.rhs ? task.rhs + start : nullptr,
                    task.width, task.result + start);
    });
    return 64;
}
}
