// Sweep, first half: t for each pair of a patch, accurate relative to itself.
#pragma once

#include "rows.h"

constexpr Index PATCH_SIDE = 512, BAND_ROWS = 16;
constexpr Index ROW_ROOM = PATCH_SIDE + 64;  // for a row of a patch, in whole groups of vectors

// A block of pairs that is worked on at once. On the diagonal, only its upper triangle is.
struct Patch {
    Span rows, columns;

    bool diagonal() const { return rows.first == columns.first; }
    // The first column, on a whole vector, that `row` meets.
    template <class T>
    Index start(Index row) const {
        return diagonal() ? row / LANES<T> * LANES<T> : 0;
    }
};

// Piece `index` of a part, or an empty span beyond its end. Pieces are about equal, and start on a panel.
template <class T>
Span piece(Span part, Index index) {
    const Index side = round_up(ceil_div(part.count, ceil_div(part.count, PATCH_SIDE)), PANEL<T>), at = index * side;
    return {part.part, part.first + at, at, std::clamp<Index>(part.count - at, 0, side)};
}

// Calls visit(patch, block) for blocks between parts. The blocks take turns, so that their sums cancel early.
template <class T, class Blocks, class Visit>
void each_patch(const std::vector<Span>& parts, const Blocks& blocks, Visit visit) {
    const Index pieces = ceil_div(std::max(parts.front().count, parts.back().count), PATCH_SIDE);
    for (Index down = 0; down < pieces; ++down)
        for (Index across = 0; across < pieces; ++across)
            for (const auto& block : blocks) {
                const Patch patch{piece<T>(parts[block.left], down), piece<T>(parts[block.right], across)};
                if (patch.rows.count && patch.columns.count && patch.rows.first <= patch.columns.first) visit(patch, block);
            }
}

struct Block {
    Index left, right;  // parts
    BlockKind kind = AA;
    double scale = 1;
};

// Calls task(start, stop) for ranges of a patch's rows that are whole bands.
template <class Task>
void each_band(Team& team, const Patch& patch, Task task) {
    const Index bands = std::clamp<Index>(patch.rows.count / BAND_ROWS / (3 * team.threads), 1, 4);
    team.for_ranges(patch.rows.count, (bands == 3 ? 2 : bands) * BAND_ROWS, task);
}

// Room for a number for each pair of any patch.
template <class T>
Matrix<T> patch_buffer(Scratch& scratch, const Rows<T>& rows) {
    const Index side = std::min(PATCH_SIDE, std::max(rows.parts.front().count, rows.parts.back().count));
    const Index stride = round_up(side, 64) + 16;  // An odd number of cache lines spreads a column over the cache.
    return {scratch.take<T>(side * stride), stride};
}

// A pair whose rows are too near for a product to tell them apart. Indices are within the patch.
template <class T>
struct NearPair {
    std::int32_t row, column;
    T coefficient;
};

struct Crowded {};  // So many pairs are near that anchors would cost less than repairing them.

template <class T>
class Distances {
public:
    const Rows<T>& rows;
    Matrix<T> kept = {};  // t from an earlier sweep, by the pairs' places in `rows`
    std::vector<NearPair<T>> near_pairs[PATCH_SIDE / BAND_ROWS];

    Distances(const Rows<T>& rows, bool may_give_up) : rows(rows), may_give_up(may_give_up) {}

    // A smooth kernel that is far wider than a pair's norms does not notice the pair's rounding.
    void forgive_for(const Profile& profile, double largest_rate) {
        if (profile.bounded && profile.smooth)
            harmless_norms = tolerances.harmless / tolerances.near_pair / largest_rate / std::max(1., std::abs(profile.exponent));
    }

    // Which pairs are near, given t and the sums of their norms.
    INLINE Mask<T> is_near(Vector<T> t, Vector<T> norms) const {
        return t < (norms > harmless_norms ? strict * norms : lenient * norms);
    }

    // Calls task(start, stop) on ranges of rows, as `each_band` does. Each must `fill` its rows.
    template <class Task>
    void sweep(Team& team, const Patch& patch, Task task) {
        begin(patch);
        each_band(team, patch, task);
        end();
    }
    void begin(const Patch& patch) {
        for (auto& pairs : near_pairs) pairs.clear();
        // Anchors cost about as much as repairing two dozen pairs in each row, or a pair in 200.
        const double share = std::max(24. / rows.sets.total_rows(), 1. / 200) / (patch.diagonal() ? 2 : 1);
        repairs_left = may_give_up ? Index(share * patch.rows.count * patch.columns.count) + 16 : INT64_MAX;
    }
    void end() const {
        if (repairs_left < 0) throw Crowded();
    }

    // Writes t for some rows of the patch. False if the sweep is going to be given up.
    bool fill(const Patch& patch, Index start, Index stop, Matrix<T> t) {
        if (repairs_left < 0) return false;
        const Index count = patch.columns.count;
        if (!kept.data && !rows.direct) multiply_residuals(patch, start, stop, t);
        if (!kept.data && rows.direct)
            in_steps<4>(start, stop, [&](auto height, Index i) {
                rows.radial ? by_features<true, height>(patch, i, t) : by_features<false, height>(patch, i, t);
            });
        for (Index i = start; i < stop; ++i) {
            const Index from = patch.start<T>(i), row = patch.rows.first + i;
            T* out = &t(i, 0);
            if (kept.data) {
                const T* source = &kept(row, patch.columns.first);
                for (Index j = from; j < count; j += LANES<T>) store<T>(out + j, load<T>(source + j, count - j));
            }
            if (rows.radial && !rows.direct && !finish_row(patch, i, out)) return false;
        }
        return true;
    }

private:
    const bool may_give_up;
    const T strict = sizeof(T) == 4 ? tolerances.near_pair : tolerances.near_pair_float64, lenient = tolerances.near_pair_float64;
    T harmless_norms = 0;
    std::atomic<Index> repairs_left{0};

    void multiply_residuals(const Patch& patch, Index start, Index stop, Matrix<T> t) const {
        constexpr Index P = PANEL<T>, DEPTH = PANEL_DEPTH<T>;
        const Index count = patch.columns.count;
        for (Index k = 0; k < rows.features; k += DEPTH)
            for (Index j = patch.start<T>(start) / P * P; j < count; j += P)
                for (Index i = start, next; i < stop; i = next) {
                    const bool on_diagonal = patch.diagonal() && i / P == j / P;
                    const Index step = on_diagonal ? std::min(P, BAND_ROWS) : P;
                    next = std::min(stop, (i / step + 1) * step);
                    const Index from = std::max(j, patch.start<T>(i)), width = std::min(count, j + P) - from;
                    if (width <= 0) continue;
                    const Index row = patch.rows.first + i, column = patch.columns.first + from;
                    const T* next_panel = j + P < count ? &rows.panel(patch.columns.first + j + P)(k, 0)
                                                        : &rows.panel(patch.columns.first)(k + DEPTH, 0);
                    multiply_panel(rows.panel(row).from(k, 0).transposed(), rows.panel(column).from(k, 0), next - i, width,
                                   std::min(DEPTH, rows.features - k), t.from(i, from), k ? Write::ADD : Write::SET, next_panel);
                    if (rows.anchors > 1 && k + DEPTH >= rows.features)  // Picks each column's row offset.
                        multiply_panel<T>({rows.row_offsets + row, 1, rows.count}, {rows.one_hot + column, rows.count}, next - i,
                                          width, rows.anchors, t.from(i, from), Write::ADD);
                }
    }

    template <bool RADIAL, int ROWS>
    void by_features(const Patch& patch, Index top, Matrix<T> t) const {
        const T* own = rows.panel(patch.rows.first + top).data;
        const Index features = rows.features, count = patch.columns.count;
        for (Index j = patch.start<T>(top) / PANEL<T> * PANEL<T>; j < count; j += PANEL<T>) {
            const T* others = rows.panel(patch.columns.first + j).data;
            Vector<T> sums[ROWS][PANEL_VECTORS] = {};
            for (Index k = 0; k < features * PANEL<T>; k += PANEL<T>)
                UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (Index v = 0; v < PANEL_VECTORS; ++v) {
                    const Vector<T> other = load<T>(others + k + v * LANES<T>), step = own[k + i] - other;
                    sums[i][v] += RADIAL ? step * step : own[k + i] * other;
                }
            UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (Index v = 0; v < PANEL_VECTORS; ++v)
                store<T>(&t(top + i, j + v * LANES<T>), sums[i][v]);
        }
    }

    // Turns products into squared distances, and takes near pairs directly.
    bool finish_row(const Patch& patch, Index i, T* out) {
        const Index row = patch.rows.first + i, count = patch.columns.count, from = patch.start<T>(i);
        const T own_norm = rows.norms[row], own_offset = rows.anchors > 1 ? 0 : own_norm, share = strict;
        const T* norms = rows.norms + patch.columns.first;
        const T* offsets = rows.column_offsets + rows.anchor_of[row] * rows.count + patch.columns.first;
        const bool fresh = !kept.data;
        auto& pairs = near_pairs[i / BAND_ROWS];
        const size_t before = pairs.size();
        for (Index j = from; j < count; j += LANES<T>) {
            Vector<T> t = load<T>(out + j);
            if (fresh) store<T>(out + j, t = (own_offset + load<T>(offsets + j)) - 2 * t);
            const Vector<T> both = own_norm + load<T>(norms + j);
            if (!any_lane(t < share * both)) continue;
            for (unsigned lanes = lane_bits<T>(is_near(t, both)); lanes; lanes &= lanes - 1)
                if (const Index column = j + __builtin_ctz(lanes); column < count && (!patch.diagonal() || column > i))
                    pairs.push_back({std::int32_t(i), std::int32_t(column), 0});
        }
        if (patch.diagonal()) out[i] = 0 * own_norm;  // which keeps a NaN
        if (pairs.size() == before) return true;
        if ((repairs_left -= pairs.size() - before) < 0) return false;
        const char* own = rows.source(patch.rows.part, patch.rows.local_first + i);
        for (size_t index = before; fresh && index < pairs.size(); ++index) {
            const Index j = pairs[index].column;
            out[j] = rows.direct_distance(own, rows.source(patch.columns.part, patch.columns.local_first + j));
        }
        return true;
    }
};

// Zeroes what a row holds outside the patch. On the diagonal that is the lower triangle, and the row's own
// entry is multiplied by `own_factor`.
template <class T>
INLINE inline void trim_row(const Patch& patch, Index i, T* row, T own_factor) {
    const Index last = (patch.columns.count - 1) / LANES<T> * LANES<T>;
    store<T>(row + last, lane_numbers<T>() < T(patch.columns.count - last) ? load<T>(row + last) : 0);
    if (!patch.diagonal()) return;
    const Index from = patch.start<T>(i);
    const Vector<T> ahead = lane_numbers<T>() - T(i - from), values = load<T>(row + from);
    store<T>(row + from, ahead > 0 ? values : ahead == 0 ? values * own_factor : 0);
}
