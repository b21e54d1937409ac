// The pair sums of small problems, a group at a time. Every pair's t is kept, and the kernel, the weights and the guard
// work on all of a group's lanes at once. A problem that float32 cannot hold is done again in a group of float64.
#pragma once

#include "differences.h"
#include "mixture.h"
#include "rules.h"

// Whether a group's rows are quicker across the lanes than along them.
inline bool has_short_rows(const Sets& sets) {
    return sets.features <= 24 || (sets.batch >= 4 && sets.total_rows() * sets.features <= 384);
}

inline bool suits_small_sums(const PairSumCall& call) {
    const Sets& sets = call.sets;
    const Index rows = sets.total_rows();
    if (call.per_bandwidth || call.gradient_only || !call.scales[AA] || rows < 2) return false;
    // With more rows, a sweep of products is quicker, and sooner so for a kernel that is worked in float64 here.
    const Index most_rows = sets.features <= 12 ? 128 : has_short_rows(sets) ? 96 : sets.features <= 256 ? 56 : 40;
    if (rows > (sets.batch < 4 ? 12 : sets.profile.radial ? most_rows : most_rows / 2)) return false;
    // The lanes share one mixture, so the problems' rates may differ only by a factor.
    const double* first = sets.rates.of(0);
    for (Index problem = 0; problem < (sets.rates.stride ? sets.batch : 1); ++problem)
        for (Index index = 0; index < sets.bandwidths; ++index)
            if (const double* own = sets.rates.of(problem); !(std::abs(own[index] / *own * (*first / first[index]) - 1) < 1e-14))
                return false;
    return true;
}

template <class T>
class SmallSums {
public:
    using V = Vector<T>;
    static constexpr Index L = LANES<T>;

    SmallSums(Team& alone, const PairSumCall& call) : alone(alone), call(call) {
        each_entry([&](Index entry, Index i, Index j) {
            const Place left = place_of(i), right = place_of(j);
            const BlockKind kind = kind_of(left, right);
            const bool left_out =
                (i == j && !call.self_pairs[i >= n]) || (kind == BB && sets.draws > 1 && left.part == right.part);
            // A pair within a set stands for both of its orders.
            scales[entry] = left_out ? 0 : call.scales[kind] * (kind == AB || i == j ? 1 : 2);
        });
    }

    // Does the problems problem(0) … problem(count − 1), and returns those that need float64.
    template <class Stored, class Problem>
    std::vector<Index> run(Index problems, Problem problem) {
        auto by = [&](auto differences, Index step) {
            std::vector<Index> doubtful;
            for (Index start = 0; start < problems; start += step) {
                const Group<T> group(std::min(step, problems - start), [&](Index lane) { return problem(start + lane); });
                const unsigned lanes = sum_group(group, differences);
                for (Index lane = 0; lanes && lane < group.used; ++lane)
                    if (lanes >> lane & 1) doubtful.push_back(group.problems[lane]);
            }
            return doubtful;
        };
        auto with = [&](auto radial) {
            if (has_short_rows(sets)) return by(AcrossProblems<T, Stored, radial>(call, scratch), L);
            return by(AlongFeatures<T, Stored, radial>(call, scratch), group_size(sets));
        };
        if constexpr (sizeof(T) == 8)
            if (!sets.profile.radial) return with(std::false_type());
        return with(std::true_type());
    }

    // Long rows leave lanes idle, so that they are still in cache for the gradient.
    static Index group_size(const Sets& sets) { return std::clamp<Index>(4096 / sets.features, 1, L); }

private:
    struct Place {
        Index part, local;
    };
    // Σ w k, Σ |w k|, Σ |w|, Σ |w| over pairs of equal rows and over self-pairs, and Σ C² t in each block.
    struct Tally {
        Wide<T> total;
        V size = {}, weight = {}, alike = {}, self = {}, squares[3] = {};
    };

    Team& alone;
    const PairSumCall& call;
    const Sets& sets = call.sets;
    const bool radial = sets.profile.radial, needs_grad = call.gradients[0] || call.gradients[1];
    const Index n = sets.rows[0], count = sets.total_rows(), pairs = count * (count - 1) / 2;
    const Index arguments = pairs + (radial ? 1 : count), room = pairs + count + Mixture<T>::GROUP;
    const Mixture<T> mixture{sets.profile, sets.rates.of(0), sets.bandwidths};
    Scratch scratch;
    V *const t = scratch.zeros<V>(room), *const values = scratch.take<V>(room), *const slopes = scratch.take<V>(room);
    double* const scales = scratch.take<double>(pairs + count);
    Wide<T>* const weights = call.weights[AB].left || call.weights[AB].dense ? scratch.take<Wide<T>>(pairs + count) : nullptr;

    Place place_of(Index row) const {
        const Index part_rows = sets.rows[1] / sets.draws;
        return row < n           ? Place{0, row}
               : sets.draws == 1 ? Place{1, row - n}
                                 : Place{1 + (row - n) / part_rows, (row - n) % part_rows};
    }
    static BlockKind kind_of(Place left, Place right) { return left.part ? BB : right.part ? AB : AA; }

    template <class Visit>
    void each_entry(Visit visit) const {
        for (Index i = 0, pair = 0; i < count; ++i) {
            visit(pairs + i, i, i);
            for (Index j = i + 1; j < count; ++j) visit(pair++, i, j);
        }
    }

    // Returns a bit for each lane that needs float64.
    template <class Differences>
    unsigned sum_group(const Group<T>& group, const Differences& differences) {
        differences.write_arguments(group, t);
        V sum = {}, within = {};  // of all t, and the largest within a set
        for (Index i = 0, pair = 0; i < count; ++i) {
            V row = radial ? V{} : t[pairs + i];
            for (Index j = i + 1; j < count; ++j, ++pair) {
                row += t[pair];
                if (i >= n || j < n) within = t[pair] > within ? t[pair] : within;
            }
            sum += row;
        }
        const V factors = rate_factors(group, sum, within);
        if (any_lane(factors != 1))
            for (Index entry = 0; entry < arguments - radial; ++entry) t[entry] *= factors;
        mixture((const T*)t, arguments * L, (T*)values, needs_grad ? (T*)slopes : nullptr);

        if (weights) write_weights(group);
        // A row that is not finite spoils its whole problem.
        const V slope_factors = T(radial ? 2 : 1) * factors + 0 * sum, reach = T(tolerances.alike / pairs) * sum * factors;
        const Tally tally = weights ? weigh<true>(slope_factors, reach) : weigh<false>(slope_factors, reach);
        for (Index lane = 0; lane < group.used; ++lane) call.set_total(group.problems[lane], tally.total[lane] + 0 * sum[lane]);
        V norms[2] = {};
        if (needs_grad) differences.write_gradients(group, slopes, norms);
        if (sizeof(T) == 8) return 0;

        auto in_range = [](V size) { return (size >= T(tolerances.least_size)) & (size <= T(tolerances.most_size)); };
        Mask<T> sound = in_range(sum) & in_range(factors) & in_range(sum * factors);
        if (call.guarded) sound &= is_accurate(tally, norms, factors);
        return lane_bits<T>(~sound & (sum == sum));
    }

    // What each lane's rates are, over those of the mixture.
    V rate_factors(const Group<T>& group, V sum, V within) {
        V factors = broadcast<T>(1);
        const bool plain_rows = !sets.row_weights[0];
        const bool all_sampled = plain_rows && n <= SCALE_ROWS && count - n <= SCALE_ROWS;
        const Mask<T> seen = (within >= T(tolerances.blind_below * tolerances.blind_below)) &
                             (within <= T(tolerances.blind_above * tolerances.blind_above));
        const bool unmoved = sets.rule == GIVEN || (sets.rule == SCALE && all_sampled && !any_lane(~seen));
        if (unmoved && !sets.rates.stride && !sets.resolved_rates) return factors;
        for (Index lane = 0; lane < group.used; ++lane) {
            const Index problem = group.problems[lane];
            double divisor = 1;
            if (is_settled_first(sets, problem))
                divisor = sets.rule == SCALE && all_sampled && seen[lane] ? 1 : settled_divisor(alone, sets, problem);
            else if (sets.rule != GIVEN)
                divisor = sum[lane] * 0 + (sets.rule == MEAN ? sum[lane] / (2 * pairs) : median_square(lane));
            divisor = divisor == 0 ? 1 : divisor;
            if (sets.resolved_rates) divided_rates(sets, problem, divisor);
            factors[lane] = *sets.rates.of(problem) / *sets.rates.of(0) / divisor;
        }
        for (Index lane = group.used; lane < L; ++lane) factors[lane] = factors[group.used - 1];
        return factors;
    }

    // That of the distances that are not zero, where the plain median is zero.
    double median_square(Index lane) const {
        T* const squares = (T*)values;
        Index zeros = 0;
        for (Index pair = 0; pair < pairs; ++pair) zeros += (squares[pair] = t[pair][lane] > 0 ? t[pair][lane] : 0) == 0;
        const Index skipped = zeros > pairs / 2 && zeros < pairs ? zeros : 0;
        return std::pow(mean_root_at(squares, pairs, (skipped + pairs - 1) / 2, (skipped + pairs) / 2), 2);
    }

    void write_weights(const Group<T>& group) const {
        const Index part_rows = sets.rows[1] / sets.draws;
        each_entry([&](Index entry, Index i, Index j) {
            const Place left = place_of(i), right = place_of(j);
            const BlockKind kind = kind_of(left, right);
            const Weights& given = call.weights[kind];
            for (Index lane = 0; lane < L; ++lane) {
                const Index problem = group.problems[lane];
                const Index row = problem * (left.part ? part_rows : n) + left.local;
                const Index column = problem * (right.part ? part_rows : n) + right.local;
                double weight = given.left ? given.left[row] * given.right[column] : 1;
                if (given.left_groups && given.left_groups[row] != given.right_groups[column]) weight = 0;
                if (given.dense)  // Within a set, only the symmetric part counts.
                    given.with_dense(problem, [&](auto matrix) {
                        weight = matrix(left.local, right.local);
                        if (kind != AB) weight = (weight + matrix(right.local, left.local)) / 2;
                    });
                weights[entry].set(lane, scales[entry] * weight);
            }
        });
    }

    // Also turns the slopes into the coefficients of the gradient.
    template <bool WEIGHTED>
    Tally weigh(V slope_factors, V reach) const {
        Tally tally;
        auto add = [&](Index entry, const V& value) INLINE {
            UNROLL for (Index part = 0; part < Wide<T>::PARTS; ++part) tally.total.parts[part] +=
                Wide<T>::part_of(value, part) * (WEIGHTED ? weights[entry].parts[part] : broadcast<double>(scales[entry]));
            const V w = WEIGHTED ? weights[entry].rounded() : broadcast<T>(scales[entry]);
            tally.size += magnitude<T>(w * value), tally.weight += magnitude<T>(w);
            return w;
        };
        const V spoiled = 0 * slope_factors;
        for (Index i = 0, pair = 0; i < count; ++i) {
            const V own = add(pairs + i, values[pairs + (radial ? 0 : i)]);
            // Equal rows round alike whether or not a row meets itself.
            tally.self += WEIGHTED ? magnitude<T>(own) : broadcast<T>(std::abs(call.scales[i >= n]));
            if (needs_grad && !radial) slopes[pairs + i] *= 2 * own * slope_factors;
            for (int side = i >= n; side < 2; ++side) {
                V squares = {};
                for (Index stop = pair + (side ? count - std::max(n, i + 1) : n - i - 1); pair < stop; ++pair) {
                    const V w = add(pair, values[pair]), argument = t[pair];
                    tally.alike += argument <= reach ? magnitude<T>(w) : 0;
                    if (!needs_grad) continue;
                    V coefficient = slopes[pair] * w * slope_factors;
                    if (radial) coefficient = argument == 0 ? spoiled : coefficient;  // Equal rows add nothing.
                    slopes[pair] = coefficient, squares += coefficient * argument * coefficient;
                }
                tally.squares[i >= n ? BB : side ? AB : AA] += squares;
            }
        }
        return tally;
    }

    // The guard of `PairSum`, for each lane. It has no shift for a flat kernel, and sums a gradient in one long run.
    Mask<T> is_accurate(const Tally& tally, const V (&norms)[2], V factors) const {
        const V mean = tally.size / tally.weight, repeated = tally.alike + tally.self;
        const V scale = sets.profile.bounded ? broadcast<T>(1) : mean > 1 ? mean : 1;
        const V allowed = T(tolerances.value_relative) * magnitude<T>(tally.total.rounded()) +
                          T(tolerances.value_absolute / 4) * scale * tally.weight;
        Mask<T> accurate = T(tolerances.value_error) * mean * repeated <= allowed;
        if (sets.profile.bounded) accurate &= mean < T(tolerances.flat_share * sets.bandwidths);
        const T share = std::pow(tolerances.term_error / tolerances.gradient_bound * std::max(1., count / 64.), 2);
        const V repeats = tally.self > 0 ? repeated / tally.self : 1;
        for (int side : {0, 1})
            if (call.gradients[side])
                accurate &= share * repeats * (2 * tally.squares[side] + tally.squares[AB]) <= norms[side] * factors;
        return accurate | (tally.weight == 0);
    }
};

// The problems from `start` to `stop`.
inline int sum_small_problems(Team& alone, const PairSumCall& call, Index start, Index stop) {
    const Sets& sets = call.sets;
    const auto in_order = [&](Index index) { return start + index; };
    if (sets.float64) return SmallSums<double>(alone, call).run<double>(stop - start, in_order), USED_FLOAT64;
    std::vector<Index> doubtful;
    const auto [least, most] = std::minmax_element(sets.rates.of(0), sets.rates.of(0) + sets.bandwidths);
    // The guard knows kernels of the distance alone, and lanes that would stay idle make float64 cost nothing.
    if (sets.profile.radial && *least >= tolerances.least_size && *most <= tolerances.most_size &&
        (sets.batch > LANES<double> || !has_short_rows(sets)))
        doubtful = SmallSums<float>(alone, call).run<float>(stop - start, in_order);
    else
        for (Index problem = start; problem < stop; ++problem) doubtful.push_back(problem);
    if (doubtful.empty()) return 0;
    SmallSums<double>(alone, call).run<float>(doubtful.size(), [&](Index index) { return doubtful[index]; });
    return USED_FLOAT64;
}
