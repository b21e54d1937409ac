// Prepare: the rows of one problem as short residuals from a few anchors, packed for the products.
//
// With z = c + r, for rows i and j of the anchors g and h,
//     ‖z_i − z_j‖² = row_offsets[h][i] + column_offsets[g][j] − 2 r_i·r_j,
// and no term is much larger than the result. Anchor 0 is the centre, which is all that plain data needs.
#pragma once

#include "arguments.h"

constexpr Index MOST_ANCHORS = 48;
// So few features are quicker by differences than by products, or than by products with anchors.
constexpr Index MOST_DIRECT_FEATURES = 8, MOST_DIRECT_CLUSTERED = 24;

template <class T, class Stored>
T squared_distance(const Stored* first, const Stored* second, Index features) {
    Vector<T> sums[4] = {};
    Index k = 0;
    for (; k + 4 * LANES<T> <= features; k += 4 * LANES<T>) UNROLL for (Index v = 0; v < 4; ++v) {
            const Vector<T> step = load<T>(first + k + v * LANES<T>) - load<T>(second + k + v * LANES<T>);
            sums[v] += step * step;
        }
    for (; k < features; k += LANES<T>) {
        const Vector<T> step = load<T>(first + k, features - k) - load<T>(second + k, features - k);
        sums[0] += step * step;
    }
    return sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Consecutive rows. `first` counts through all parts, each of which starts on a new panel.
struct Span {
    Index part, first, local_first, count;
};

struct Packing {
    bool for_gradient = false;
    bool centred = false;  // A kernel of the dot product is centred only for a caller that has no use for the rows' mean.
    bool distances_known = false;
};

template <class T>
class Rows {
public:
    static constexpr Index P = PANEL<T>;
    const Sets& sets;
    const Index problem, features = sets.features;
    const bool radial = sets.profile.radial, direct;  // by differences, which are exact and need no anchors
    std::vector<Span> parts;                          // the first set, then each draw of the second
    Index count = 0, anchors = 1;
    const Index padded_features = round_up(features, LANES<T>), strip_width = std::min(P, padded_features);

    T *columns = nullptr, *strips = nullptr;  // the residuals, in the layouts of `panel` and `strip`
    T *norms, *column_offsets, *row_offsets, *one_hot;
    Matrix<T> points, moved;  // the anchors, and the anchors less the centre
    std::int32_t* anchor_of;
    double typical_norm, largest_norm = 0;
    bool finite = true;

    Rows(Team& team, Scratch& scratch, const Sets& sets, Index problem, bool clustered, Packing packing)
        : sets(sets), problem(problem), direct(features <= (clustered ? MOST_DIRECT_CLUSTERED : MOST_DIRECT_FEATURES)) {
        for (Index part = 0; part < (sets.data[1] ? 1 + sets.draws : 1); ++part) {
            parts.push_back({part, count, 0, part ? sets.rows[1] / sets.draws : sets.rows[0]});
            count += round_up(parts.back().count, P);
        }
        points = {scratch.zeros<T>((clustered ? MOST_ANCHORS : 1) * padded_features), padded_features};
        if (radial || packing.centred) find_centre(team);
        if (clustered && !direct) find_anchors(scratch);  // HSIC asks for both sides, though only one may need them.
        if (!packing.distances_known || direct || anchors > 1) columns = scratch.take<T>(count * features);
        if (packing.for_gradient && !direct) strips = scratch.take<T>(count * round_up(features, strip_width));
        norms = column_offsets = scratch.zeros<T>(count);
        anchor_of = scratch.zeros<std::int32_t>(count);
        if (anchors > 1)
            for (T** table : {&column_offsets, &row_offsets, &one_hot}) *table = scratch.zeros<T>(count * anchors);
        T* distances_to_centre = anchors > 1 ? scratch.zeros<T>(count) : norms;
        // Threads that wrote to the same lines of a panel would take them from each other.
        const Index step = anchors == 1 ? std::min<Index>(P, 64 / sizeof(T)) : P;
        team.for_ranges(count, std::max(step, 8192 / features / P * P), [&](Index start, Index stop) {
            for (Index first = start; first < stop; first += step) {
                const Index later_rows = round_up(parts.back().count, P), in_first = round_up(parts[0].count, P);
                const Span& part = parts[first < in_first ? 0 : 1 + (first - in_first) / later_rows];
                const Span span{part.part, first, first - part.first, std::min(step, part.first + part.count - first)};
                if (span.count <= 0) continue;
                columns ? pack(span, distances_to_centre) : pack_strips(span);
                if (anchors > 1) move_to_anchors(span, distances_to_centre);
            }
        });
        measure(distances_to_centre);
    }

    // (features, P): the panel's rows from `row` on, transposed.
    Matrix<T> panel(Index row) const { return {columns + row / P * P * features + row % P, P}; }
    // (rows, strip_width): the features from `feature` on, to the end of their strip.
    Matrix<T> strip(T* base, Index feature) const { return {base + feature / P * P * count + feature % P, strip_width}; }

    const char* source(Index part, Index local) const {
        return sets.set(part > 0, problem, part ? (part - 1) * parts[part].count + local : local);
    }
    // The row at a place among all real rows.
    const char* source(Index place) const { return place < sets.rows[0] ? source(0, place) : source(1, place - sets.rows[0]); }
    INLINE Vector<T> read(const char* row, Index feature, bool whole = false) const {
        const Index available = whole ? LANES<T> : features - feature;
        if constexpr (sizeof(T) == 8)
            if (sets.float64) return load<T>((const double*)row + feature, available);
        return load<T>((const float*)row + feature, available);
    }

    T direct_distance(const char* first, const char* second) const {
        if constexpr (sizeof(T) == 8)
            if (sets.float64) return squared_distance<T>((const double*)first, (const double*)second, features);
        return squared_distance<T>((const float*)first, (const float*)second, features);
    }

private:
    T gaps[MOST_ANCHORS][MOST_ANCHORS];  // squared distances between anchors

    // Rows at golden-ratio steps, which no period in the data can match.
    const char* scattered(Index index) const {
        const double turns = index * 0.6180339887498949;
        return source(Index((turns - std::floor(turns)) * sets.total_rows()));
    }

    // A median of three means, which one outlier or NaN cannot move.
    void find_centre(Team& team) {
        const Index each = std::clamp<Index>(sets.total_rows() / 8, 1, 16);
        const char* sample[48];
        for (Index index = 0; index < 3 * each; ++index) sample[index] = scattered(index);
        team.for_ranges(features, 1024, [&](Index start, Index stop) {
            Vector<T> sums[1024 / LANES<T>][3];
            for (Index index = 0; index < 3 * each; ++index)  // row by row, as memory is quickest
                for (Index k = start, group = index / each, added = index % each; k < stop; k += LANES<T>) {
                    Vector<T>& sum = sums[(k - start) / LANES<T>][group];
                    sum = added ? sum + read(sample[index], k) : read(sample[index], k);
                }
            for (Index k = start; k < stop; k += LANES<T>) {
                auto& means = sums[(k - start) / LANES<T>];
                for (Vector<T>& mean : means) mean = mean * 0 == 0 ? mean / T(each) : 0;
                const auto ordered = means[0] < means[1];
                const Vector<T> low = ordered ? means[0] : means[1], high = ordered ? means[1] : means[0];
                store<T>(&points(0, k), means[2] < low ? low : means[2] > high ? high : means[2]);
            }
        });
    }

    T distance_to(Index anchor, const char* row) const {
        Vector<T> sum = {};
        for (Index k = 0; k < features; k += LANES<T>) {
            const Vector<T> step = read(row, k) - load<T>(&points(anchor, k));
            sum += step * step;
        }
        return sum_lanes<T>(sum);
    }

    // Each row of a sample joins the first leader near it, or becomes one. Leaders of crowds become anchors.
    void find_anchors(Scratch& scratch) {
        struct Leader {
            const char* row;
            Index members;
        };
        std::vector<Leader> leaders;
        const Index size = std::clamp<Index>(sets.total_rows() / 6, 16, 192);
        for (Index index = 0; index < size; ++index) {
            const char* row = scattered(index);
            const T reach = tolerances.cluster * distance_to(0, row);
            const auto leader_of_row = std::find_if(leaders.begin(), leaders.end(),
                                                    [&](Leader leader) { return direct_distance(row, leader.row) <= reach; });
            if (leader_of_row != leaders.end())
                ++leader_of_row->members;
            else if (std::isfinite(reach))
                leaders.push_back({row, 1});
        }
        std::stable_sort(leaders.begin(), leaders.end(), [](Leader x, Leader y) { return x.members > y.members; });
        // Among many clusters, a lone row of the sample most likely stands for one more.
        const Index least_members = 2 * Index(leaders.size()) <= size ? 1 : 2;
        moved = {scratch.zeros<T>(MOST_ANCHORS * padded_features), padded_features};
        for (const Leader& leader : leaders) {
            if (leader.members < least_members || anchors == MOST_ANCHORS) break;
            for (Index k = 0; k < features; k += LANES<T>) {
                store<T>(&points(anchors, k), read(leader.row, k));
                store<T>(&moved(anchors, k), read(leader.row, k) - load<T>(&points(0, k)));
            }
            for (Index other = 0; other <= anchors; ++other)
                gaps[anchors][other] = gaps[other][anchors] = distance_to(other, leader.row);
            ++anchors;
        }
        gaps[0][0] = 0;
    }

    // Writes the residuals of rows within one panel, and their squared lengths.
    void pack(Span span, T* lengths) {
        const Index row_bytes = sets.row_bytes(span.part > 0), width = features;
        const char* const rows = source(span.part, span.local_first);
        const bool moves = !(direct && radial);
        const T* origins[P];
        for (Index i = 0; i < span.count; ++i) origins[i] = &points(anchor_of[span.first + i], 0);
        Vector<T> totals[PANEL_VECTORS] = {};
        // A whole square needs none of the checks, which cost as much as the copy.
        auto pack_square = [&](auto whole, Index top, Index k) INLINE {
            Vector<T> square[LANES<T>], sum = {};
            T* const own_strip = strips ? &strip(strips, k)(span.first + top, 0) : nullptr;
            T* const target = &panel(span.first + top)(k, 0);
            const Index down = strip_width;
            UNROLL for (Index lane = 0; lane < LANES<T>; ++lane) {
                square[lane] = Vector<T>{};
                if (!whole && top + lane >= span.count) continue;
                square[lane] = read(rows + (top + lane) * row_bytes, k, whole);
                if (whole || moves) square[lane] -= load<T>(origins[top + lane] + k);
            }
            if (own_strip) UNROLL for (Index lane = 0; lane < LANES<T>; ++lane) store<T>(own_strip + lane * down, square[lane]);
            transpose<T>(square);
            UNROLL for (Index lane = 0; lane < LANES<T>; ++lane) {
                if (!whole && k + lane >= width) continue;
                store<T>(target + lane * P, square[lane]);
                if (!whole && !moves) square[lane] -= points(0, k + lane);
                sum += square[lane] * square[lane];
            }
            totals[top / LANES<T>] += sum;
        };
        for (Index k = 0; k < width; k += LANES<T>)
            for (Index top = 0; top < span.count; top += LANES<T>)
                if (moves && k + LANES<T> <= width && top + LANES<T> <= span.count)
                    pack_square(std::true_type(), top, k);
                else
                    pack_square(std::false_type(), top, k);
        for (Index top = 0; top < span.count; top += LANES<T>) store<T>(lengths + span.first + top, totals[top / LANES<T>]);
    }

    // The same for rows around the centre whose distances are known, which need no panel.
    void pack_strips(Span span) {
        const Index row_bytes = sets.row_bytes(span.part > 0);
        const char* const rows = source(span.part, span.local_first);
        Vector<T> squares[P] = {};
        for (Index first = 0; first < features; first += P)
            for (Index i = 0; i < span.count; ++i)
                UNROLL for (Index at = 0; at < P; at += LANES<T>) if (const Index k = first + at; k < features) {
                    const Vector<T> residual = read(rows + i * row_bytes, k) - load<T>(&points(0, k));
                    if (strips) store<T>(&strip(strips, first)(span.first + i, at), residual);
                    squares[i] += residual * residual;
                }
        for (Index i = 0; i < span.count; ++i) norms[span.first + i] = sum_lanes<T>(squares[i]);
    }

    // Gives each row of a panel, which is packed around the centre, to its nearest anchor, and packs it again.
    void move_to_anchors(Span span, const T* distances_to_centre) {
        T shifts[MOST_ANCHORS][P];
        auto project = [&] {
            multiply_panel(moved, panel(span.first), anchors, span.count, features, {shifts[0], P}, Write::SET);
        };
        project();
        for (Index i = 0; i < span.count; ++i) {
            const T own = distances_to_centre[span.first + i];
            T least = tolerances.nearer * own;
            for (Index anchor = 1; anchor < anchors; ++anchor)
                if (const T distance = own + gaps[0][anchor] - 2 * shifts[anchor][i]; distance < least)
                    least = distance, anchor_of[span.first + i] = anchor;
        }
        pack(span, norms);
        project();
        for (Index i = 0, row = span.first; i < span.count; ++i, ++row)
            for (Index anchor = 0, own = anchor_of[row]; anchor < anchors; ++anchor) {
                const T offset = norms[row] + 2 * (shifts[own][i] - shifts[anchor][i]);
                column_offsets[anchor * count + row] = offset;
                row_offsets[anchor * count + row] = -(offset + gaps[own][anchor]) / 2;  // as a term of the product
                one_hot[anchor * count + row] = anchor == own;
            }
    }

    void measure(const T* lengths) {
        T sample[15];
        Index taken = 0, place = 0;
        const Index step = ceil_div(sets.total_rows(), 15);
        for (const Span& part : parts) {
            for (Index local = 0; local < part.count; ++local) {
                const T length = lengths[part.first + local];
                if (std::isfinite(length))
                    largest_norm = std::max<double>(largest_norm, length);
                else if (const char* row = source(part.part, local); direct_distance(row, row) == 0)
                    largest_norm = INFINITY;
                else
                    finite = false;
            }
            for (; place < part.count; place += step)
                sample[taken++] = std::isfinite(lengths[part.first + place]) ? lengths[part.first + place] : 0;
            place -= part.count;
        }
        std::nth_element(sample, sample + taken / 2, sample + taken);
        typical_norm = sample[taken / 2];
    }
};
