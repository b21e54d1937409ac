// HSIC and CKA. One sweep gives the value. The gradient is that of a pair sum whose weights are centred grams.
#pragma once

#include <array>
#include <optional>

#include "pair_sum.h"
#include "shortcuts.h"

// The sums that the value needs, and the value from them.
struct Criteria {
    enum { XX, YY, XY };
    double inner[3] = {};  // of two gram matrices, and after `centre` of the centred ones
    double* margins[2];    // each gram's row sums, and after `centre` what each row adds to its entries

    void centre(Index n, bool unbiased) {
        const double row_divisor = unbiased ? n - 2 : n, total_divisor = (unbiased ? n - 1 : n) * row_divisor;
        double sums[2] = {}, products[3] = {};
        for (Index i = 0; i < n; ++i) {
            for (int side : {0, 1}) sums[side] += margins[side][i], products[side] += margins[side][i] * margins[side][i];
            products[XY] += margins[0][i] * margins[1][i];
        }
        for (int pair : {XX, YY, XY})
            inner[pair] += sums[pair == YY] * sums[pair != XX] / total_divisor - 2 * products[pair] / row_divisor;
        for (int side : {0, 1})
            for (Index i = 0; i < n; ++i) margins[side][i] = margins[side][i] / row_divisor - sums[side] / total_divisor / 2;
    }

    // What divides the inner product of the centred grams to give the result.
    double divisor(const DependenceCall& call) const {
        const double n = call.sides[0].rows[0];
        return call.normalised ? std::sqrt(inner[XX]) * std::sqrt(inner[YY]) : n * (call.unbiased ? n - 3 : n);
    }
    // The gradient's weights are the other side's centred gram, plus this many times the side's own.
    double own_share(const DependenceCall& call, int side) const { return call.normalised ? -inner[XY] / inner[side] : 0; }

    // Near a CKA of 1, those two nearly cancel.
    bool weights_cancel(const DependenceCall& call) const {
        return call.normalised && (call.gradients[0] || call.gradients[1]) &&
               inner[XY] > tolerances.most_alignment * divisor(call);
    }

    void write(const DependenceCall& call, Index problem) const {
        const double value = inner[XY] / divisor(call);
        call.sides[0].float64 ? ((double*)call.total)[problem] = value : ((float*)call.total)[problem] = value;
    }
};

// Sweeps both sides' gram matrices together: for the value, and then for the gradients.
template <class T>
class DependenceSweep {
public:
    DependenceSweep(Team& team, const DependenceCall& call, Index problem, bool clustered)
        : team(team), call(call), problem(problem) {
        constexpr Index MOST_KEPT_ROWS = 4096;
        for (int side : {0, 1}) {
            const Sets& sets = call.sides[side];
            auto& prepared = sides[side].emplace(team, scratch, sets, problem, clustered,
                                                 Packing{call.gradients[side] != nullptr, is_linear(sets.profile)});
            if (needs_grad && n <= MOST_KEPT_ROWS && sets.features > 48 && !prepared.distances.kept.data)
                keep_distances(team, scratch, prepared.distances);
            mixtures.emplace_back(sets.profile, prepared.rates.data(), sets.bandwidths, nullptr, prepared.is_flat());
            buffers[side] = patch_buffer(scratch, prepared.rows);
        }
        row_sums = {scratch.take<double>(PATCH_SIDE * 5), 5};
        column_sums = {scratch.take<double>(ceil_div(std::min(n, PATCH_SIDE), BAND_ROWS) * 2 * width), 2 * width};
    }

    int run() {
        find_criteria();
        if (!sides[0]->rows.finite || !sides[1]->rows.finite) criteria.inner[Criteria::XY] = NAN;
        if (sizeof(T) == 4 && criteria.weights_cancel(call)) throw NeedsFloat64();
        criteria.write(call, problem);
        if (needs_grad) write_gradients();
        return sides[0]->publish_rates() | sides[1]->publish_rates();
    }

private:
    using BothRows = T[2][ROW_ROOM];

    Team& team;
    const DependenceCall& call;
    const Index problem, n = call.sides[0].rows[0], width = round_up(std::min(n, PATCH_SIDE), LANES<T>);
    const bool needs_grad = call.gradients[0] || call.gradients[1];
    const T own_factor = call.unbiased ? 0 : 0.5;
    Scratch scratch;
    std::optional<Prepared<T>> sides[2];
    std::vector<Mixture<T>> mixtures;
    Matrix<T> buffers[2];
    // What each row adds to the entries of each side's gram. A later level holds what rounding left of the one before.
    std::vector<std::array<const T*, 2>> effects;
    // For each row of a patch, the three inner products and both margins; for each band, both grams' column sums.
    Matrix<double> row_sums, column_sums;
    Criteria criteria;

    // Calls use(patch, i, values, slopes) for each row of each patch, and then finish(patch).
    template <class Use, class Finish>
    void sweep(bool with_slopes, Use use, Finish finish) {
        const Block blocks[] = {{0, 0}};
        each_patch<T>(sides[0]->rows.parts, blocks, [&](const Patch& patch, Block) {
            for (auto& side : sides) side->distances.begin(patch);
            each_band(team, patch, [&](Index start, Index stop) {
                for (int side : {0, 1})
                    if (!sides[side]->distances.fill(patch, start, stop, buffers[side])) return;
                alignas(64) BothRows values, slopes;
                for (Index i = start; i < stop; ++i) {
                    for (int side : {0, 1})
                        evaluate_row(patch, i, side, values[side], with_slopes && call.gradients[side] ? slopes[side] : nullptr);
                    use(patch, i, values, slopes);
                }
            });
            for (auto& side : sides) side->distances.end();
            finish(patch);
        });
    }

    // The values are less the effects.
    void evaluate_row(const Patch& patch, Index i, int side, T* values, T* slopes) {
        const Index from = patch.start<T>(i), count = patch.columns.count;
        trim_row(patch, i, &buffers[side](i, 0), T(1));
        mixtures[side](&buffers[side](i, from), count - from, values + from, slopes ? slopes + from : nullptr);
        if (slopes) trim_row(patch, i, slopes, own_factor);
        for (const auto& level : effects) {
            const T own = level[side][patch.rows.first + i], *others = level[side] + patch.columns.first;
            for (Index j = from; j < count; j += LANES<T>) store<T>(values + j, load<T>(values + j) - own - load<T>(others + j));
        }
    }

    void add_row(const Patch& patch, Index i, BothRows& values) {
        const double x = patch.diagonal() * own_factor * values[0][i], y = patch.diagonal() * own_factor * values[1][i];
        for (int side : {0, 1}) trim_row(patch, i, values[side], own_factor);
        double *const of_x = &column_sums(i / BAND_ROWS, 0), *const of_y = of_x + width;
        if (i % BAND_ROWS == 0) std::fill_n(of_x, 2 * width, 0);
        Vector<double> sums[5] = {};
        for (Index j = patch.start<T>(i), count = patch.columns.count; j < count; j += LANES<double>) {
            const Vector<double> first = load<double>(values[0] + j), second = load<double>(values[1] + j);
            sums[0] += first * first, sums[1] += second * second, sums[2] += first * second, sums[3] += first, sums[4] += second;
            store<double>(of_x + j, load<double>(of_x + j) + first), store<double>(of_y + j, load<double>(of_y + j) + second);
        }
        // Every entry is counted twice. The diagonal's were halved on both sides, which is once too often.
        const double diagonal[3] = {x * x, y * y, x * y};
        UNROLL for (int pair = 0; pair < 3; ++pair) row_sums(i, pair) =
            2 * (sum_lanes<double>(sums[pair]) + (patch.diagonal() ? diagonal[pair] : 0));
        row_sums(i, 3) = sum_lanes<double>(sums[3]), row_sums(i, 4) = sum_lanes<double>(sums[4]);
    }

    void add_patch(const Patch& patch) {
        for (Index i = 0; i < patch.rows.count; ++i) {
            for (int pair = 0; pair < 3; ++pair) criteria.inner[pair] += row_sums(i, pair);
            for (int side : {0, 1}) {
                criteria.margins[side][patch.rows.first + i] += row_sums(i, 3 + side);
                double* const columns = criteria.margins[side] + patch.columns.first;
                for (Index j = 0; i % BAND_ROWS == 0 && j < patch.columns.count; ++j)
                    columns[j] += column_sums(i / BAND_ROWS, side * width + j);
            }
        }
    }

    // The sums of uncentred products lose twice the digits that centring takes. Where that matters, a second sweep
    // multiplies entries that are centred already.
    void find_criteria() {
        for (bool cancels = true; cancels && effects.size() < 2;) {
            criteria = {};
            for (int side : {0, 1}) criteria.margins[side] = scratch.zeros<double>(sides[side]->rows.count);
            sweep(
                false, [&](const Patch& patch, Index i, BothRows& values, BothRows&) { add_row(patch, i, values); },
                [&](const Patch& patch) { add_patch(patch); });
            const Criteria uncentred = criteria;
            criteria.centre(n, call.unbiased);
            cancels = false;
            effects.emplace_back();
            for (int side : {0, 1}) {
                // A float32 result can spare more of float64's digits.
                const double share = tolerances.centred_share * (Index(sizeof(T)) > call.sides[0].item_bytes() ? 1e-3 : 1);
                cancels |= criteria.inner[side] < share * uncentred.inner[side];
                T* level = scratch.take<T>(sides[side]->rows.count);
                std::copy_n(criteria.margins[side], sides[side]->rows.count, level);
                effects.back()[side] = level;
            }
            if (cancels && sizeof(T) == 4) throw NeedsFloat64();
        }
    }

    void write_gradients() {
        std::optional<Gradient<T>> gradients[2];
        double squares[2] = {}, sizes[2];
        for (int side : {0, 1}) {
            char* const targets[2] = {call.gradients[side], nullptr};
            gradients[side].emplace(team, scratch, sides[side]->distances, targets);
            sizes[side] = criteria.inner[side] > 0 ? std::sqrt(criteria.inner[side]) : 1;
        }
        auto weigh_row = [&](const Patch& patch, Index i, BothRows& values, BothRows& slopes) {
            for (int side : {0, 1}) {
                if (!call.gradients[side]) continue;
                // Weights of unit norm keep the coefficients within the range of float32.
                const T other = 1 / sizes[1 - side], own = criteria.own_share(call, side) / sizes[1 - side];
                row_sums(i, side) = gradients[side]->write_coefficients(patch, i, &buffers[side](i, 0), [&](Index j) INLINE {
                    return load<T>(slopes[side] + j) * (other * load<T>(values[1 - side] + j) + own * load<T>(values[side] + j));
                });
            }
        };
        sweep(true, weigh_row, [&](const Patch& patch) {
            for (int side : {0, 1}) {
                if (!call.gradients[side]) continue;
                for (Index i = 0; i < patch.rows.count; ++i) squares[side] += 2 * row_sums(i, side);
                gradients[side]->add(patch, buffers[side]);
            }
        });
        for (int side : {0, 1}) {
            if (!call.gradients[side]) continue;
            const double factor = (call.sides[side].profile.radial ? 4 : 2) * sizes[1 - side] / criteria.divisor(call);
            if (gradient_cancels(gradients[side]->finish(0, factor), squares[side]) && sizeof(T) == 4) throw NeedsFloat64();
        }
    }
};

// With linear kernels, the inner product of two centred grams is the squared norm of a covariance.
inline bool suits_covariances(const DependenceCall& call) {
    const Sets *x = call.sides, *y = x + 1;
    const double n = x->rows[0], dx = x->features, dy = y->features;
    return is_linear(x->profile) && is_linear(y->profile) && !call.unbiased &&
           dx * dy + call.normalised * (dx * dx + dy * dy) * 2 / 3 < n * (dx + dy + 32) / 2;
}

// False if the result needs more digits than T has.
template <class T>
bool by_covariances(Team& team, const DependenceCall& call, Index problem) {
    const Index n = call.sides[0].rows[0], widths[2] = {call.sides[0].features, call.sides[1].features};
    const Index starts[2] = {0, widths[0]}, both = widths[0] + widths[1], step = ceil_div(16384, both);
    Scratch scratch;
    // Both sides' rows, centred and of unit variance, and their covariances.
    const Matrix<T> rows{scratch.take<T>(n * both), both};
    // HSIC needs those between the sides alone. A side's own could be far larger than its rows.
    const Index kept = call.normalised ? both : widths[0], skipped = call.normalised ? 0 : widths[0];
    const Matrix<T> covariances{scratch.take<T>(kept * (both - skipped)) - skipped, both - skipped};
    double scales[2];
    for (int side : {0, 1}) {
        const T* given = (const T*)call.sides[side].set(0, problem);
        const Index width = widths[side];
        const auto [means, squares] = moments_of(team, scratch, call.sides[side], 0, problem);
        double variance = 0;
        for (Index k = 0; k < width; ++k)
            variance += squares[k] / n - means[k] / n * means[k] / n, means[k] = means[k] / n + given[k];
        scales[side] = variance > 0 ? std::sqrt(variance) : 1;
        team.for_ranges(n, step, [&, means = means, shrink = 1 / scales[side]](Index start, Index stop) {
            for (Index i = start; i < stop; ++i) {
                T* target = &rows(i, starts[side]);
                for (Index k = 0; k < width; ++k) target[k] = (given[i * width + k] - means[k]) * shrink;
            }
        });
    }
    Criteria criteria;
    for (int pair = call.normalised ? 0 : Criteria::XY; pair < 3; ++pair) {
        const int left = pair == Criteria::YY, right = pair != Criteria::XX;
        for (Index top = 0, height; top < widths[left]; top += height) {  // A symmetric block skips most of one half.
            height = left == right ? std::min<Index>(256, widths[left] - top) : widths[left];
            const Index row = starts[left] + top, column = starts[right] + top, width = widths[right] - top;
            multiply(team, rows.from(0, row).transposed(), rows.from(0, column), height, width, n, covariances.from(row, column));
            for (Index i = 0; i < height; ++i) {
                const T* entries = &covariances(row + i, column);
                const Index mirrored = left == right ? height : 0;
                double sums[2] = {};
                for (Index j = 0; j < width; ++j) sums[j >= mirrored] += double(entries[j]) * entries[j];
                for (Index j = mirrored; call.normalised && j < width; ++j) covariances(column + j, row + i) = entries[j];
                criteria.inner[pair] += sums[0] + sums[1] * (left == right ? 2 : 1);
            }
        }
    }
    if (sizeof(T) == 4 && criteria.weights_cancel(call)) return false;
    const double unit = call.normalised ? 1
                                        : std::pow(scales[0] * scales[1], 2) * *call.sides[0].rates.of(problem) *
                                              *call.sides[1].rates.of(problem);
    for (int side : {0, 1}) {
        if (!call.gradients[side]) continue;
        const Index from = call.normalised ? 0 : starts[1 - side], depth = call.normalised ? both : widths[1 - side];
        const Matrix<T> own = covariances.from(starts[side], starts[side]);
        const T share = criteria.own_share(call, side);
        for (Index i = 0; call.normalised && i < widths[side]; ++i)
            for (Index j = 0; j < widths[side]; ++j) own.data[i * both + j] *= share;
        T* gradient = (T*)call.gradients[side] + problem * n * widths[side];
        const Matrix<T> right = call.normalised || side ? covariances : covariances.transposed();
        multiply<T>(team, rows.from(0, from), right.from(from, starts[side]), n, widths[side], depth, {gradient, widths[side]});
        const double factor = 2 * unit / criteria.divisor(call) / scales[side];
        team.for_ranges(n * widths[side], 16384, [&](Index start, Index stop) {
            for (Index at = start; at < stop; ++at) gradient[at] *= factor;
        });
    }
    criteria.inner[Criteria::XY] *= unit;
    criteria.write(call, problem);
    return true;
}
