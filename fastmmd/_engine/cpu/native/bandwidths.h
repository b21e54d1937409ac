// Bandwidths from the data, and whether float32 can hold a problem.
#pragma once

#include "distances.h"
#include "moments.h"
#include "selection.h"

// Sweeps all pairs of rows once, and keeps their t for later sweeps.
template <class T>
void keep_distances(Team& team, Scratch& scratch, Distances<T>& distances) {
    const Rows<T>& rows = distances.rows;
    const Matrix<T> kept{scratch.take<T>(rows.count * (rows.count + 16)), rows.count + 16};
    std::vector<Block> blocks;
    for (Index left = 0; left < Index(rows.parts.size()); ++left)
        for (Index right = left; right < Index(rows.parts.size()); ++right) blocks.push_back({left, right});
    each_patch<T>(rows.parts, blocks, [&](const Patch& patch, Block) {
        const Matrix<T> t = kept.from(patch.rows.first, patch.columns.first);
        distances.sweep(team, patch, [&](Index start, Index stop) { distances.fill(patch, start, stop, t); });
    });
    distances.kept = kept;
}

// Order statistics of the kept distances between distinct rows.
template <class T>
class Selection {
public:
    Selection(Team& team, const Distances<T>& distances) : team(team), t(distances.kept), parts(distances.rows.parts) {
        for (const Span& part : parts)
            for (Index local = 0; local < part.count; ++local) places.push_back(part.first + local);
    }

    // The median distance; that of the distances that are not zero, where the plain median is.
    double median() {
        const Index count = places.size() * (places.size() - 1) / 2;
        double median = mean_root((count - 1) / 2, count / 2, count);
        if (median == 0)
            if (const Index zeros = gather(0, 0).second.size(); zeros < count)
                median = mean_root((zeros + count - 1) / 2, (zeros + count) / 2, count);
        return median;
    }

private:
    Team& team;
    const Matrix<T> t;
    const std::vector<Span>& parts;
    std::vector<Index> places;

    // How many values lie under `low`, and the values from `low` to `high`.
    std::pair<Index, std::vector<T>> gather(T low, T high) const {
        constexpr Index ROWS = 32;
        std::vector<std::vector<T>> inside(ceil_div(places.size(), ROWS));
        std::atomic<Index> below{0};
        team.for_ranges(places.size(), ROWS, [&](Index start, Index stop) {
            Scratch scratch;
            T* kept = scratch.take<T>(ROWS * places.size() + LANES<T>);
            Index count = 0, under = 0;
            for (Index index = start; index < stop; ++index)
                for (const Span& part : parts) {
                    const Index row = places[index], end = part.first + part.count;
                    for (Index j = std::max(part.first, row + 1); j < end; j += LANES<T>) {
                        const Vector<T> values = load<T>(&t(row, j), end - j);
                        const unsigned present = end - j < LANES<T> ? (1u << (end - j)) - 1 : ~0u;
                        under += __builtin_popcount(lane_bits<T>(values < low) & present);
                        count += store_lanes<T>(kept + count, values, lane_bits<T>((values >= low) & (values <= high)) & present);
                    }
                }
            below += under;
            inside[start / ROWS].assign(kept, kept + count);
        });
        for (size_t index = 1; index < inside.size(); ++index)
            inside[0].insert(inside[0].end(), inside[index].begin(), inside[index].end());
        return {below, std::move(inside[0])};
    }

    // A sample brackets the two ranks, so that only the values near them need to be ordered.
    double mean_root(Index lower, Index upper, Index count) const {
        std::vector<T> sample(count < 4000 ? 0 : Index(std::pow(count, 0.62)));
        std::uint64_t state = 1;
        for (T& value : sample) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            const Index i = (state >> 44) * places.size() >> 20, j = (state >> 24 & 0xfffff) * (places.size() - 1) >> 20;
            value = j < i ? t(places[j], places[i]) : t(places[i], places[j + 1]);
        }
        auto bound = [&](double offset, T otherwise) {
            const double at = double(lower) / count * sample.size() + offset;
            if (at < 0 || at >= sample.size()) return otherwise;
            std::nth_element(sample.begin(), sample.begin() + Index(at), sample.end());
            return sample[Index(at)];
        };
        for (double margin = 1.5 * std::sqrt(sample.size());; margin = INFINITY) {
            auto [below, inside] = gather(bound(-margin, -INFINITY), bound(margin, INFINITY));
            if (below > lower || below + Index(inside.size()) <= upper) {
                if (margin < INFINITY) continue;
                return NAN;
            }
            inside.resize(inside.size() + LANES<T>);
            return mean_root_at(inside.data(), inside.size() - LANES<T>, lower - below, upper - below);
        }
    }
};

struct NeedsFloat64 {};

inline double work_of(const Sets& sets) {
    return 0.5 * sets.total_rows() * sets.total_rows() * (sets.features + 32 * sets.bandwidths);
}

// Calls attempt(T(), clustered), from the cheapest way to the one that the data need.
template <class Attempt>
int cheapest_first(const Sets& sets, Attempt attempt) {
    // Under this much work float64 costs nothing, and so few pairs would not average their rounding errors away.
    constexpr double LEAST_FLOAT32_WORK = 1 << 14;
    bool float64 = sets.float64 || work_of(sets) < LEAST_FLOAT32_WORK * sets.bandwidths, clustered = false;
    while (true) {
        try {
            return float64 ? attempt(0.0, clustered) : attempt(0.0f, clustered);
        } catch (const Crowded&) {
            clustered = true;
        } catch (const NeedsFloat64&) {
            float64 = true, clustered = false;
        }
    }
}

// One problem, ready to be swept: its rows, its distances and its rates.
template <class T>
struct Prepared {
    Rows<T> rows;
    Distances<T> distances;
    std::vector<double> rates;
    double largest_rate;
    int status = sizeof(T) == 8 ? USED_FLOAT64 : 0;

    // `kept` is the (batch, n, m) matrix of t that an earlier call kept. It serves if it has this precision.
    Prepared(Team& team, Scratch& scratch, const Sets& sets, Index problem, bool clustered, Packing packing = {},
             char* kept = nullptr)
        : rows(team, scratch, sets, problem, clustered && sets.profile.radial,
               {packing.for_gradient, packing.centred, kept && sets.item_bytes() == sizeof(T)}),
          distances(rows, !clustered),
          rates(sets.rates.of(problem), sets.rates.of(problem) + sets.bandwidths) {
        require_float32_range(rows.largest_norm);
        if (sets.rule != GIVEN) {
            double square = NAN;
            if (rows.finite && sets.rule == MEAN) square = summed_variance(team, sets, problem);
            if (rows.finite && sets.rule == MEDIAN)
                square = sets.draws > 1 ? pooled_median_square(team, clustered) : median_square(team, scratch, distances);
            for (double& rate : rates) rate /= square == 0 ? 1 : square;
        }
        status |= rows.anchors > 1 ? USED_ANCHORS : 0;
        largest_rate = *std::max_element(rates.begin(), rates.end());
        for (double rate : rates) require_float32_range(rate);
        const Profile& profile = sets.profile;
        if (!profile.radial)
            require_float32_range(
                std::pow(rows.largest_norm * largest_rate + profile.offset, profile.exponent * (1 + profile.squared)));
        distances.forgive_for(profile, largest_rate);
        const Span columns = rows.parts.back();
        if (kept && rows.sets.item_bytes() == sizeof(T))
            distances.kept = {(T*)kept + rows.problem * rows.sets.rows[0] * columns.count - columns.first, columns.count};
    }

    int publish_rates() const {
        if (rows.sets.rule != GIVEN)
            std::copy(rates.begin(), rates.end(), rows.sets.resolved_rates + rows.problem * rates.size());
        return status;
    }

    // Whether the kernel is so wide that its values are best taken relative to k(0).
    bool is_flat() const {
        const Profile& profile = rows.sets.profile;
        return profile.bounded && !profile.squared && 2 * rows.typical_norm * largest_rate < 1;
    }

private:
    static double median_square(Team& team, Scratch& scratch, Distances<T>& distances) {
        keep_distances(team, scratch, distances);
        return std::pow(Selection<T>(team, distances).median(), 2);
    }

    // Each draw is padded to whole panels, and the distances of many short draws would be mostly padding.
    double pooled_median_square(Team& team, bool clustered) const {
        Sets pooled = rows.sets;
        pooled.draws = 1;
        Scratch scratch;
        const Rows<T> all(team, scratch, pooled, rows.problem, clustered, {});
        Distances<T> between(all, !clustered);
        return median_square(team, scratch, between);
    }

    static void require_float32_range(double size) {
        if (sizeof(T) == 4 && (size < tolerances.least_size || size > tolerances.most_size)) throw NeedsFloat64();
    }
};
