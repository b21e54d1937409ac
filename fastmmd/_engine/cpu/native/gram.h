// The gram matrix, its product with vectors, and the sums of its rows and columns.
#pragma once

#include "bandwidths.h"
#include "gradient.h"
#include "mixture.h"

// Their tails are so heavy that the largest entries' rounding shows beside the mean entry.
template <class T>
void require_float64_for_short_dots(const Sets& sets) {
    if (sizeof(T) == 4 && !sets.profile.radial && sets.features < 8) throw NeedsFloat64();
}

template <class T, class Stored>
int write_matrix(Team& team, const MatrixCall& call, Index problem, bool clustered) {
    const Sets& sets = call.sets;
    require_float64_for_short_dots<T>(sets);
    Scratch scratch;
    Prepared<T> prepared(team, scratch, sets, problem, clustered, {}, call.given_distances);
    const Rows<T>& rows = prepared.rows;
    const Mixture<T> mixture(sets.profile, prepared.rates.data(), sets.bandwidths);
    const Index last = rows.parts.size() - 1, m = rows.parts[last].count, offset = problem * sets.rows[0] * m;
    const Matrix<T> buffer = patch_buffer(scratch, rows);
    const Matrix<Stored> result{(Stored*)call.values + offset, m}, kept{(Stored*)call.distances + offset, m};
    const Block blocks[] = {{0, last}};
    each_patch<T>(rows.parts, blocks, [&](const Patch& patch, Block) {
        const Index top = patch.rows.local_first, left = patch.columns.local_first, count = patch.columns.count;
        prepared.distances.sweep(team, patch, [&](Index start, Index stop) {
            if (!prepared.distances.fill(patch, start, stop, buffer)) return;
            alignas(64) T values[ROW_ROOM];
            for (Index i = start; i < stop; ++i) {
                const Index from = patch.start<T>(i);
                trim_row(patch, i, &buffer(i, 0), T(1));
                mixture(&buffer(i, from), count - from, values + from, nullptr);
                for (Index j = from; j < count; j += LANES<T>) {
                    store<T>(&result(top + i, left + j), load<T>(values + j), count - j);
                    if (call.distances) store<T>(&kept(top + i, left + j), load<T>(&buffer(i, j)), count - j);
                }
            }
        });
        if (last) return;
        constexpr Index STEP = LANES<Stored>;
        team.for_ranges(count, 64, [&](Index start, Index stop) {  // the lower triangle
            for (Index i = 0; i < (patch.diagonal() ? stop : patch.rows.count); i += STEP)
                for (Index j = patch.diagonal() ? std::max(start, i) : start; j < stop; j += STEP) {
                    const Index height = std::min(STEP, patch.rows.count - i), width = std::min(STEP, count - j);
                    Stored square[STEP][STEP];
                    copy_matrix(result.from(top + i, left + j).transposed(), width, height, Matrix<Stored>{square[0], STEP});
                    for (Index lane = 0; lane < width; ++lane)
                        store<Stored>(&result(left + j + lane, top + i), load<Stored>(square[lane]),
                                      top + i == left + j ? lane : height);
                }
        });
    });
    return prepared.publish_rates();
}

// Turns t into the kernel's values, with zeros outside the patch.
template <class T>
void apply_kernel(const Mixture<T>& mixture, const Patch& patch, Index i, T* row, T own_factor) {
    alignas(64) T values[ROW_ROOM];
    const Index from = patch.start<T>(i), count = patch.columns.count - from;
    trim_row(patch, i, row, T(1));
    mixture(row + from, count, values, nullptr);
    std::fill_n(row, from, 0);
    std::copy_n(values, count, row + from);
    trim_row(patch, i, row, own_factor);
}

// Each band of a patch meets the vectors while it is in the cache. Within one set, a patch serves its mirror image too.
template <class T, class Stored>
int write_product(Team& team, const ProductCall& call, Index problem, bool clustered) {
    constexpr Index P = PANEL<T>;
    const Sets& sets = call.sets;
    require_float64_for_short_dots<T>(sets);
    Scratch scratch;
    Prepared<T> prepared(team, scratch, sets, problem, clustered);
    const Rows<T>& rows = prepared.rows;
    const Mixture<T> mixture(sets.profile, prepared.rates.data(), sets.bandwidths);
    const Matrix<T> buffer = patch_buffer(scratch, rows);
    const Index last = rows.parts.size() - 1, n = sets.rows[0], m = rows.parts[last].count, width = call.width;
    const Matrix<Stored> given{(Stored*)call.vectors + problem * m * width, width};
    const Matrix<Stored> result{(Stored*)call.result + problem * n * width, width};
    // Both are kept in strips of a panel's width.
    T *const vectors = scratch.take<T>(m * round_up(width, P)), *const sums = scratch.zeros<T>(n * round_up(width, P));
    for (Index k = 0; k < width; k += P) copy_matrix(given.from(0, k), m, std::min(P, width - k), Matrix<T>{vectors + k * m, P});
    auto add = [&](const Patch& patch, bool of_columns, Index start, Index stop) {
        const Span own = of_columns ? patch.columns : patch.rows, other = of_columns ? patch.rows : patch.columns;
        for (Index k = 0; k < width; k += P)
            multiply_patch<T>(patch, buffer, of_columns, start, stop, {vectors + k * m + other.local_first * P, P},
                              std::min(P, width - k), {sums + k * n + own.local_first * P, P}, true);
    };
    const Block blocks[] = {{0, last}};
    each_patch<T>(rows.parts, blocks, [&](const Patch& patch, Block) {
        prepared.distances.sweep(team, patch, [&](Index start, Index stop) {
            if (!prepared.distances.fill(patch, start, stop, buffer)) return;
            for (Index i = start; i < stop; ++i) apply_kernel(mixture, patch, i, &buffer(i, 0), T(0.5));
            add(patch, false, start, stop);
        });
        if (!last) team.for_ranges(patch.columns.count, 48, [&](Index start, Index stop) { add(patch, true, start, stop); });
    });
    for (Index i = 0; i < n; ++i)
        for (Index k = 0; k < width; k += P) std::copy_n(sums + k * n + i * P, std::min(P, width - k), &result(i, k));
    return prepared.publish_rates();
}

template <class T>
int write_margins(Team& team, const MarginsCall& call, Index problem, bool clustered) {
    const Sets& sets = call.sets;
    Scratch scratch;
    Prepared<T> prepared(team, scratch, sets, problem, clustered);
    const Rows<T>& rows = prepared.rows;
    const Mixture<T> mixture(sets.profile, prepared.rates.data(), sets.bandwidths);
    const Matrix<T> buffer = patch_buffer(scratch, rows);
    const Index last = rows.parts.size() - 1;
    double* const sums[] = {call.sums[0] + problem * sets.rows[0], call.sums[last] + problem * sets.rows[last]};
    for (int side : {0, 1}) std::fill_n(sums[side], sets.rows[side ? last : 0], 0);
    const Block blocks[] = {{0, last}};
    each_patch<T>(rows.parts, blocks, [&](const Patch& patch, Block) {
        prepared.distances.sweep(team, patch, [&](Index start, Index stop) {
            if (!prepared.distances.fill(patch, start, stop, buffer)) return;
            for (Index i = start; i < stop; ++i) apply_kernel(mixture, patch, i, &buffer(i, 0), T(call.self_pairs ? 0.5 : 0));
        });
        add_margins<1>(team, patch, buffer, false, sums[0] + patch.rows.local_first);
        add_margins<1>(team, patch, buffer, true, sums[1] + patch.columns.local_first);
    });
    return prepared.publish_rates();
}
