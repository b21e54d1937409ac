// A whole loss: Σ over blocks of scale · Σ_ij w_ij k(z_i, z_j), its gradients, and the guard on both.
#pragma once

#include "bandwidths.h"
#include "gradient.h"
#include "mixture.h"

inline void fill_with_nan(const Sets& sets, int side, Index problem, char* gradient) {
    for (Index row = 0; gradient && row < sets.rows[side]; ++row)
        std::memset(gradient + sets.offset(side, problem, row), 0xff, sets.features * sets.item_bytes());
}

template <class T>
class PairSum {
public:
    PairSum(Team& team, const PairSumCall& call, Index problem, bool clustered)
        : team(team),
          call(call),
          problem(problem),
          prepared(team, scratch, call.sets, problem, clustered, {call.gradients[0] || call.gradients[1]}, call.distances),
          gradient(team, scratch, prepared.distances, call.gradients) {
        const Sets& sets = call.sets;
        for (Index output = 0; output < outputs; ++output)
            mixtures.emplace_back(sets.profile, &prepared.rates[output], call.per_bandwidth ? 1 : sets.bandwidths,
                                  call.bandwidth_weights ? call.bandwidth_weights + problem * sets.bandwidths : nullptr, shifted);
    }

    int run() {
        if (!rows.finite) {
            for (Index output = 0; output < outputs; ++output) call.set_total(problem * outputs + output, NAN);
            for (int side : {0, 1}) fill_with_nan(call.sets, side, problem, call.gradients[side]);
            return prepared.publish_rates();
        }
        each_patch<T>(rows.parts, blocks(), [&](const Patch& patch, const Block& block) { sweep(patch, block); });
        // Rounding averages out over different pairs, but adds up over pairs of equal rows.
        const double repeats = self_weight > 0 ? std::abs(alike_weight) / self_weight : 1;
        bool cancels = false;
        for (int side : {0, 1})
            if (call.gradients[side])
                cancels |= gradient_cancels(gradient.finish(side, rows.radial ? 2 : 1), squares[side] * std::max(1., repeats));
        double sum = 0;
        for (Index output = 0; output < outputs; ++output) {
            if (shifted) totals[output] += call.weight_sum * call.sets.bandwidths / outputs;
            call.set_total(problem * outputs + output, totals[output]);
            sum += totals[output];
        }
        if (sizeof(T) == 4 && call.guarded && (cancels || value_cancels(sum))) throw NeedsFloat64();
        return prepared.publish_rates();
    }

private:
    struct RowSums {
        double size, weight, alike, self, squares;
    };

    Team& team;
    const PairSumCall& call;
    const Index problem, outputs = call.per_bandwidth ? call.sets.bandwidths : 1;
    Scratch scratch;
    Prepared<T> prepared;
    const Rows<T>& rows = prepared.rows;
    Gradient<T> gradient;
    const bool shifted = prepared.is_flat() && !std::isnan(call.weight_sum) && !call.gradient_only;
    std::vector<Mixture<T>> mixtures;
    const Matrix<T> buffer = patch_buffer(scratch, rows);
    RowSums* const row_sums = scratch.take<RowSums>(PATCH_SIDE);
    double *const row_totals = scratch.take<double>(PATCH_SIDE * outputs), *const totals = scratch.zeros<double>(outputs);
    // Σ |w k|, Σ |w|, Σ w over pairs of equal rows, Σ |w| over self-pairs, and `write_coefficients` for each set.
    double size = 0, weight = 0, alike_weight = 0, self_weight = 0, squares[2] = {};

    std::vector<Block> blocks() const {
        std::vector<Block> blocks;
        const Index draws = rows.parts.size() - 1;
        if (call.scales[AA] && (call.gradients[0] || !call.gradient_only)) blocks.push_back({0, 0, AA, call.scales[AA]});
        for (Index draw = 1; draw <= draws; ++draw) {
            blocks.push_back({0, draw, AB, call.scales[AB]});
            if (call.scales[BB] && draws == 1) blocks.push_back({1, 1, BB, call.scales[BB]});
            for (Index earlier = 1; earlier < draw; ++earlier) blocks.push_back({earlier, draw, BB, call.scales[BB]});
        }
        return blocks;
    }

    bool value_cancels(double value) const {
        if (call.gradient_only) return false;
        // The caller of a lone block may yet subtract another from it.
        const bool whole = call.scales[BB] != 0, multiple = call.sets.bandwidths > 1 && !call.per_bandwidth;
        if (!shifted && multiple && prepared.is_flat()) return true;
        const double mean = size / weight, scale = call.sets.profile.bounded ? 1 : std::max(1., mean);
        const double relative = whole || !multiple ? tolerances.value_relative * std::abs(value) : 0;
        return tolerances.value_error * mean * std::abs(alike_weight) >
               relative + tolerances.value_absolute * scale * weight / (whole ? 4 : 1);
    }

    void sweep(const Patch& patch, const Block& block) {
        // A pair within a set stands for both of its orders.
        const double scale = block.scale * (block.kind == AB ? 1 : 2);
        const Weights& weights = call.weights[block.kind];
        prepared.distances.sweep(team, patch, [&](Index start, Index stop) {
            if (!prepared.distances.fill(patch, start, stop, buffer)) return;
            alignas(64) T dense[BAND_ROWS][ROW_ROOM];
            for (Index i = start; i < stop; ++i) {
                if (weights.dense && i % BAND_ROWS == 0) read_dense(patch, block, i, {dense[0], ROW_ROOM});
                if (weights.dense)
                    weigh_row<DENSE>(patch, block, scale, i, dense[i % BAND_ROWS]);
                else if (weights.left)
                    weigh_row<FACTORS>(patch, block, scale, i, dense[0]);
                else
                    weigh_row<UNIFORM>(patch, block, scale, i, nullptr);
            }
        });
        for (Index i = 0; i < patch.rows.count; ++i) {
            const RowSums& sums = row_sums[i];
            for (Index output = 0; output < outputs; ++output) totals[output] += scale * row_totals[i * outputs + output];
            size += std::abs(scale) * sums.size, weight += std::abs(scale) * sums.weight;
            alike_weight += scale * (sums.alike + sums.self / 2), self_weight += std::abs(scale * sums.self / 2);
            squares[patch.rows.part > 0] += sums.squares, squares[patch.columns.part > 0] += sums.squares;
        }
        if (gradient.wants(patch)) gradient.add(patch, buffer);
    }

    // A band of a dense W. Within a set, only its symmetric part counts.
    void read_dense(const Patch& patch, const Block& block, Index top, Matrix<T> band) const {
        const Index height = std::min(BAND_ROWS, patch.rows.count - top), from = patch.start<T>(top);
        const Index row = patch.rows.local_first + top, column = patch.columns.local_first + from,
                    width = patch.columns.count - from;
        call.weights[block.kind].with_dense(problem, [&](auto whole) {
            copy_matrix(whole.from(row, column), height, width, band.from(0, from));
            if (block.kind == AB || call.symmetric_weights) return;
            alignas(64) T mirror[BAND_ROWS][ROW_ROOM];
            copy_matrix(whole.transposed().from(row, column), height, width, Matrix<T>{mirror[0], ROW_ROOM});
            for (Index i = 0; i < height; ++i)
                for (Index j = 0; j < width; j += LANES<T>)
                    store<T>(&band(i, from + j), (load<T>(&band(i, from + j)) + load<T>(mirror[i] + j)) / 2);
        });
    }

    enum Kind { UNIFORM, FACTORS, DENSE };

    // `w` holds the row's weights if they are dense, and is room for them if they are factors.
    template <Kind KIND>
    void weigh_row(const Patch& patch, const Block& block, double scale, Index i, T* w) {
        constexpr Index STEP = LANES<double>;
        const Index from = patch.start<T>(i), count = patch.columns.count, end = round_up(count, LANES<T>);
        const bool wants_slopes = gradient.wants(patch);
        alignas(64) T values[ROW_ROOM], slopes[ROW_ROOM];
        alignas(64) double exact[ROW_ROOM];  // Rounded, equal factors would all err the same way.
        T* t = &buffer(i, 0);
        if constexpr (KIND == FACTORS) {
            const Weights& weights = call.weights[block.kind];
            const Index row = problem * rows.parts[block.left].count + patch.rows.local_first + i;
            const Index column = problem * rows.parts[block.right].count + patch.columns.local_first;
            for (Index j = from; j < end; j += STEP) {
                Vector<double> factors = weights.left[row] * load<double>(weights.right + column + j, count - j);
                if (weights.left_groups)
                    factors = load<std::int64_t>(weights.right_groups + column + j, count - j) == weights.left_groups[row]
                                  ? factors
                                  : 0;
                store<double>(exact + j, factors), store<double>(w + j, factors);
            }
        }
        const T own_factor = call.self_pairs[block.left > 0] ? 0.5 : 0;
        trim_row(patch, i, t, T(1));
        Vector<T> sizes = {}, weights = {}, alike = {};
        for (Index output = 0; output < outputs; ++output) {
            row_totals[i * outputs + output] = 0;
            mixtures[output](t + from, count - from, values + from, wants_slopes ? slopes + from : nullptr);
            if (call.gradient_only) continue;
            trim_row(patch, i, values, own_factor);
            Vector<double> sums[2] = {};
            for (Index j = from; j < count; j += LANES<T>) {
                UNROLL for (Index half = 0; half < LANES<T> / STEP; ++half) {
                    const Index at = j + half * STEP;
                    const Vector<double> value = load<double>(values + at);
                    sums[half] +=
                        KIND == UNIFORM ? value : value * (KIND == DENSE ? load<double>(w + at) : load<double>(exact + at));
                }
                sizes += magnitude<T>(KIND == UNIFORM ? load<T>(values + j) : load<T>(values + j) * load<T>(w + j));
            }
            row_totals[i * outputs + output] = sum_lanes<double>(sums[0] + sums[1]);
        }

        const T* norms = rows.norms + patch.columns.first;
        const T own_norm = rows.norms[patch.rows.first + i], reach = tolerances.alike * rows.typical_norm;
        const T share = (1 - tolerances.alike_dot) / 2;
        const bool radial = rows.radial;
        const Index first = patch.diagonal() ? i + 1 : 0;
        const bool guards_repeats = !call.gradient_only || call.scales[AA];  // A lone block has no self-pairs to weigh them by.
        for (Index j = from; guards_repeats && j < count; j += LANES<T>) {
            Mask<T> equal = radial ? load<T>(t + j) <= reach : load<T>(t + j) >= share * (own_norm + load<T>(norms + j));
            if (KIND != UNIFORM) weights += magnitude<T>(load<T>(w + j));
            if (!any_lane(equal)) continue;
            equal &= (lane_numbers<T>() >= T(first - j)) & (lane_numbers<T>() < T(count - j));
            alike += equal ? (KIND == UNIFORM ? broadcast<T>(1) : load<T>(w + j)) : 0;
        }
        RowSums& sums = row_sums[i];
        sums = {sum_lanes<T>(sizes), KIND == UNIFORM ? T(count - first + patch.diagonal() / 2.) : sum_lanes<T>(weights),
                sum_lanes<T>(alike)};
        sums.self = !patch.diagonal() ? 0 : KIND == UNIFORM ? 1 : w[i];
        if (!wants_slopes) return;
        trim_row(patch, i, slopes, own_factor);
        const T factor = scale;
        sums.squares = gradient.write_coefficients(patch, i, t, [&](Index j) INLINE {
            return KIND == UNIFORM ? factor * load<T>(slopes + j) : factor * load<T>(slopes + j) * load<T>(w + j);
        });
    }
};
