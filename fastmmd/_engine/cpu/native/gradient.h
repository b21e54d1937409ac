// Sweep, second half, and finish: from the coefficients C = w · k′ of each patch to the gradient.
//
// Row i's gradient is Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j for a kernel of the dot product. The residuals' part
// is a matrix product. The rest needs only sums of C, which cancel in float64 before they meet a row.
#pragma once

#include "distances.h"
#include "lanes.h"

// Adds the sums of a patch's rows, or with `of_columns` those of its columns. Runs of RUN numbers are summed as they
// are, and the runs in float64.
template <Index RUN, class T>
void add_margins(Team& team, const Patch& patch, Matrix<T> values, bool of_columns, double* sums) {
    const Index n = patch.rows.count, m = patch.columns.count;
    team.for_ranges(of_columns ? m : n, 128, [&](Index start, Index stop) {
        if (!of_columns) {
            for (Index i = start; i < stop; ++i) {
                Wide<T> total;
                for (Index j = patch.start<T>(i); j < m; j += RUN * LANES<T>) {
                    Vector<T> run = {};
                    UNROLL for (Index at = 0; at < RUN * LANES<T>; at += LANES<T>) if (j + at < m) run +=
                        load<T>(&values(i, j + at));
                    total.add(run);
                }
                sums[i] += total.sum();
            }
            return;
        }
        Wide<T> totals[128 / LANES<T>];
        const Index height = patch.diagonal() ? stop : n;
        for (Index i = 0; i < height; i += RUN)
            for (Index j = std::max(start, patch.start<T>(i)); j < stop; j += LANES<T>) {
                Vector<T> run = {};
                const Index last = patch.diagonal() ? std::min(height, j + LANES<T>) : height;
                UNROLL for (Index row = 0; row < RUN; ++row) if (i + row < last) run += load<T>(&values(i + row, j));
                totals[(j - start) / LANES<T>].add(run);
            }
        for (Index j = start; j < stop; ++j) sums[j] += totals[(j - start) / LANES<T>][j % LANES<T>];
    });
}

// out = values · right for some of the rows or columns, which skips the empty triangle of a diagonal patch.
template <class T>
void multiply_patch(const Patch& patch, Matrix<T> values, bool of_columns, Index start, Index stop, Matrix<T> right, Index width,
                    Matrix<T> out, bool add) {
    constexpr Index DEPTH = 128;  // Short runs keep the float32 sums accurate.
    const Matrix<T> left = of_columns ? values.transposed() : values;
    const Index depth = of_columns ? patch.rows.count : patch.columns.count, step = patch.diagonal() ? 6 : stop - start;
    for (Index k = 0; k < depth; k += DEPTH)
        for (Index i = start; i < stop; i += step) {
            const Index count = std::min(step, stop - i);
            const Index from = patch.diagonal() && !of_columns ? std::max(k, i) : k;
            const Index to = std::min(k + DEPTH, patch.diagonal() && of_columns ? i + count : depth);
            if (from < to || (!k && !add))
                multiply_panel(left.from(i, from), right.from(from, 0), count, width, to - from, out.from(i, 0),
                               k || add ? Write::ADD : Write::SET, &right(k + DEPTH, 0));
        }
}

template <class T>
class Gradient {
public:
    // `targets` has the gradient of each set, or null where none is wanted.
    Gradient(Team& team, Scratch& scratch, const Distances<T>& distances, char* const (&targets)[2])
        : team(team), distances(distances), targets{targets[0], targets[1]} {
        if (!targets[0] && !targets[1]) return;
        row_sums = scratch.zeros<double>(rows.count * (rows.direct ? rows.features : rows.anchors));
        if (!rows.direct) row_products = scratch.take<T>(rows.count * round_up(rows.features, rows.strip_width));
        started.resize(rows.count / PANEL<T>);
        if (rows.anchors == 1) return;
        one_hot = {scratch.take<T>(rows.count * MOST_ANCHORS), MOST_ANCHORS};
        copy_matrix<T>(Matrix<T>{rows.one_hot, 1, rows.count}, rows.count, rows.anchors, one_hot);
    }

    bool wants(Span span) const { return targets[span.part > 0]; }
    bool wants(const Patch& patch) const { return wants(patch.rows) || wants(patch.columns); }

    // Writes row i of C over `t`, from weights times slopes. Returns Σ C² (t + the norms), which is the
    // squared size of the terms whose rounding the gradient will carry.
    template <class Slopes>
    INLINE double write_coefficients(const Patch& patch, Index i, T* t, Slopes slopes) const {
        const Index from = patch.start<T>(i), count = patch.columns.count;
        const T* norms = rows.norms + patch.columns.first;
        const bool radial = rows.radial;
        const T exact = !(rows.direct && radial), own_norm = exact * rows.norms[patch.rows.first + i];
        Vector<T> squares = {};
        for (Index j = from; j < count; j += LANES<T>) {
            const Vector<T> argument = load<T>(t + j);
            Vector<T> coefficient = slopes(j), size = own_norm + exact * load<T>(norms + j);
            if (radial) {  // Equal rows add nothing, and near ones are taken by their exact difference.
                coefficient = argument == 0 ? 0 : coefficient;
                size = distances.is_near(argument, size) ? argument : size + argument;
            }
            store<T>(t + j, coefficient);
            squares += coefficient * size * coefficient;
        }
        std::fill_n(t, from, 0);
        return sum_lanes<T>(squares);
    }

    void add(const Patch& patch, Matrix<T> coefficients) {
        near_pairs.clear();
        for (const auto& pairs : distances.near_pairs)
            for (NearPair<T> pair : pairs)
                if ((pair.coefficient = std::exchange(coefficients(pair.row, pair.column), 0)) != 0) near_pairs.push_back(pair);
        for (bool of_columns : {false, true})
            if (wants(of_columns ? patch.columns : patch.rows))
                rows.direct ? add_by_features(patch, coefficients, of_columns) : add_by_product(patch, coefficients, of_columns);
    }

    // Writes a set's gradient, times `factor`, and returns its squared norm without the factor.
    double finish(int side, double factor) {
        double total = 0;
        for (const Span& part : rows.parts) {
            if ((part.part > 0) != side) continue;
            const Index step = std::max(FINISHED_ROWS, 8192 / rows.features / FINISHED_ROWS * FINISHED_ROWS);
            std::vector<double> squares(ceil_div(part.count, step));
            team.for_ranges(part.count, step, [&](Index start, Index stop) {
                if (rows.anchors > 1) add_anchor_row_products(part.first + start, stop - start);
                for (Index local = start; local < stop; local += FINISHED_ROWS) {
                    char* target = targets[side] + (rows.source(part.part, local) - rows.sets.data[side]);
                    const Index first = part.first + local, count = std::min(FINISHED_ROWS, stop - local);
                    const Index stride = rows.sets.row_stride(side);
                    squares[start / step] += rows.sets.float64
                                                 ? finish_rows<double>(first, count, factor, {(double*)target, stride})
                                                 : finish_rows<float>(first, count, factor, {(float*)target, stride});
                }
            });
            for (double square : squares) total += square;
        }
        return total;
    }

private:
    static constexpr Index FINISHED_ROWS = 16;  // at once, so that a strip is read in runs

    Team& team;
    const Distances<T>& distances;
    const Rows<T>& rows = distances.rows;
    char* const targets[2];
    double* row_sums;  // (anchors, rows): Σ C over each anchor's rows; by features, the gradient itself
    T* row_products;   // Σ C r, in strips
    Matrix<T> one_hot;
    std::vector<bool> started;  // whether the row products of the span that starts at a panel hold anything
    std::vector<NearPair<T>> near_pairs;

    void add_by_product(const Patch& patch, Matrix<T> coefficients, bool of_columns) {
        constexpr Index P = PANEL<T>;
        const Span own = of_columns ? patch.columns : patch.rows, other = of_columns ? patch.rows : patch.columns;
        const Index strips = ceil_div(rows.features, P), bands = ceil_div(4 * team.threads, strips);
        const Index height = round_up(ceil_div(own.count, std::max(bands, ceil_div(own.count, 128))), 6);
        const bool add = started[own.first / P];
        started[own.first / P] = true;
        team.for_each(ceil_div(own.count, height) * strips, [&](Index task) {
            const Index start = task / strips * height, stop = std::min(own.count, start + height), k = task % strips * P;
            const Index width = std::min(P, rows.features - k);
            const Matrix<T> out = rows.strip(row_products, k).from(own.first, 0);
            multiply_patch(patch, coefficients, of_columns, start, stop, rows.strip(rows.strips, k).from(other.first, 0), width,
                           out, add);
        });
        if (!near_pairs.empty()) add_near_pairs(own, other, of_columns);
        if (!rows.radial) return;
        if (rows.anchors == 1) return add_margins<8>(team, patch, coefficients, of_columns, row_sums + own.first);
        team.for_ranges(own.count, 48, [&](Index start, Index stop) {
            T sums[48][MOST_ANCHORS];
            const Matrix<T> out{sums[0] - start * MOST_ANCHORS, MOST_ANCHORS};
            for (Index anchor = 0; anchor < rows.anchors; anchor += P)
                multiply_patch(patch, coefficients, of_columns, start, stop, one_hot.from(other.first, anchor),
                               std::min(P, rows.anchors - anchor), out.from(0, anchor), false);
            for (Index anchor = 0; anchor < rows.anchors; ++anchor)
                for (Index i = start; i < stop; ++i) row_sums[anchor * rows.count + own.first + i] += out(i, anchor);
        });
    }

    // By their exact differences. A task takes some features, and some rows if those are too few to share out.
    void add_near_pairs(Span own, Span other, bool of_columns) {
        constexpr Index WIDTH = 256;
        const Index chunks = ceil_div(rows.features, WIDTH), height = ceil_div(own.count, chunks > 1 ? 1 : team.threads);
        const char *own_rows = rows.source(own.part, own.local_first), *other_rows = rows.source(other.part, other.local_first);
        const Index own_step = rows.sets.row_bytes(own.part > 0), other_step = rows.sets.row_bytes(other.part > 0);
        team.for_each(chunks * ceil_div(own.count, height), [&](Index task) {
            const Index start = task / chunks * height, first = task % chunks * WIDTH,
                        stop = std::min(rows.features, first + WIDTH);
            const Matrix<T> strip = rows.strip(row_products, first).from(own.first, 0);
            const Index strip_step = PANEL<T> * rows.count;
            for (const NearPair<T> pair : near_pairs) {
                const Index i = of_columns ? pair.column : pair.row, j = of_columns ? pair.row : pair.column;
                if (i < start || i >= start + height) continue;
                const char *from = own_rows + i * own_step, *to = other_rows + j * other_step;
                T* out = &strip(i, 0);
                for (Index k = first; k < stop; k += PANEL<T>, out += strip_step)
                    UNROLL for (Index at = 0; at < PANEL<T>; at += LANES<T>) if (k + at < stop) store<T>(
                        out + at, load<T>(out + at) + pair.coefficient * (rows.read(to, k + at) - rows.read(from, k + at)));
            }
        });
    }

    // For few features. The loops take whole vectors of columns, whose ends C holds as zeros.
    void add_by_features(const Patch& patch, Matrix<T> coefficients, bool of_columns) {
        team.for_ranges((of_columns ? patch.columns : patch.rows).count, 64, [&](Index start, Index stop) {
            in_steps<4>(0, rows.features, [&](auto width, Index k) {
                of_columns ? add_to_columns<width>(patch, coefficients, start, stop, k)
                           : add_to_rows<width>(patch, coefficients, start, stop, k);
            });
        });
    }

    template <int WIDTH>
    void add_to_rows(const Patch& patch, Matrix<T> coefficients, Index start, Index stop, Index k) const {
        constexpr Index P = PANEL<T>;
        const Index m = patch.columns.count, panel_step = P * rows.features;
        for (Index i = start; i < stop; ++i) {
            T own[WIDTH];
            Vector<T> parts[WIDTH][2] = {};
            UNROLL for (int at = 0; at < WIDTH; ++at) own[at] = rows.radial * rows.panel(patch.rows.first + i)(k + at, 0);
            const Index from = patch.start<T>(i) / P * P;
            const T *others = &rows.panel(patch.columns.first + from)(k, 0), *row = &coefficients(i, 0);
            for (Index j = from; j < m; j += P, others += panel_step) UNROLL for (Index v = 0; v < PANEL_VECTORS; ++v) {
                    if (v && j + v * LANES<T> >= m) continue;
                    const Vector<T> coefficient = load<T>(row + j + v * LANES<T>);
                    UNROLL for (int at = 0; at < WIDTH; ++at) parts[at][v % 2] +=
                        coefficient * (own[at] - load<T>(others + at * P + v * LANES<T>));
                }
            UNROLL for (int at = 0; at < WIDTH; ++at) row_sums[(k + at) * rows.count + patch.rows.first + i] +=
                sum_lanes<T>(parts[at][0] + parts[at][1]);
        }
    }

    template <int WIDTH>
    void add_to_columns(const Patch& patch, Matrix<T> coefficients, Index start, Index stop, Index k) const {
        constexpr Index P = PANEL<T>, RUN = 64;  // Short runs keep the float32 sums accurate.
        const Index n = patch.rows.count, panel_step = P * rows.features, down = coefficients.row_stride;
        for (Index j = start; j < stop; j += LANES<T>) {
            Vector<T> own[WIDTH];
            UNROLL for (int at = 0; at < WIDTH; ++at) own[at] =
                T(rows.radial) * load<T>(&rows.panel(patch.columns.first + j)(k + at, 0));
            const Index last = patch.diagonal() ? std::min(n, j + LANES<T>) : n;
            const T *others = &rows.panel(patch.rows.first)(k, 0), *column = &coefficients(0, j);
            for (Index top = 0; top < last; top += RUN) {
                Vector<T> parts[WIDTH][2] = {};
                for (Index first = top; first < std::min(last, top + RUN); first += P, others += panel_step)
                    for (Index i = 0, height = std::min(P, last - first); i < height; i += 2)
                        UNROLL for (Index turn = 0; turn < 2; ++turn) {
                            if (turn && i + turn == height) continue;
                            const Vector<T> coefficient = load<T>(column + (first + i + turn) * down);
                            UNROLL for (int at = 0; at < WIDTH; ++at) parts[at][turn] +=
                                coefficient * (own[at] - others[at * P + i + turn]);
                        }
                UNROLL for (int at = 0; at < WIDTH; ++at) {
                    const Vector<T> sum = parts[at][0] + parts[at][1];
                    double* sums = row_sums + (k + at) * rows.count + patch.columns.first + j;
                    UNROLL for (Index lane = 0; lane < LANES<T>; lane += LANES<double>)
                        store<double>(sums + lane, load<double>(sums + lane) + load<double>((const T*)&sum + lane));
                }
            }
        }
        static_assert(RUN % P == 0);
    }

    // Adds Σ_h sum_h (c_h − c_own) to the row products of some rows, and leaves each row's whole sum in its first.
    void add_anchor_row_products(Index first, Index count) {
        for (Index top = first; top < first + count; top += 24) {
            const Index height = std::min<Index>(24, first + count - top);
            T factors[24][MOST_ANCHORS];
            for (Index i = 0, row = top; i < height; ++i, ++row) {
                const Index own = rows.anchor_of[row];
                double foreign = 0;
                for (Index anchor = 0; anchor < rows.anchors; ++anchor) {
                    factors[i][anchor] = row_sums[anchor * rows.count + row];
                    foreign += anchor == own ? 0 : row_sums[anchor * rows.count + row];
                }
                factors[i][own] = -foreign;
                row_sums[row] = foreign + row_sums[own * rows.count + row];
            }
            for (Index k = 0; k < rows.features; k += PANEL<T>)
                multiply_panel<T>({factors[0], MOST_ANCHORS}, rows.moved.from(0, k), height,
                                  std::min(PANEL<T>, rows.features - k), rows.anchors, rows.strip(row_products, k).from(top, 0),
                                  Write::ADD);
        }
    }

    template <class Stored>
    double finish_rows(Index first, Index count, double factor, Matrix<Stored> target) const {
        const Index features = rows.features;
        if (!rows.radial) factor = -factor;  // The sums hold −Σ C z_j.
        if (rows.direct) {
            double square = 0;
            for (Index i = 0; i < count; ++i)
                for (Index k = 0; k < features; ++k) {
                    const double sum = row_sums[k * rows.count + first + i];
                    target(i, k) = factor * sum, square += sum * sum;
                }
            return square;
        }
        Vector<T> squares[PANEL_VECTORS] = {};
        T sums[FINISHED_ROWS];
        std::copy_n(row_sums + first, count, sums);
        const T scale = factor;
        for (Index k = 0; k < features; k += PANEL<T>) {
            const Matrix<T> own = rows.strip(rows.strips, k).from(first, 0), pulls = rows.strip(row_products, k).from(first, 0);
            for (Index i = 0; i < count; ++i)
                UNROLL for (Index v = 0; v < PANEL_VECTORS; ++v) if (const Index at = v * LANES<T>; k + at < features) {
                    const Vector<T> sum = sums[i] * load<T>(&own(i, at)) - load<T>(&pulls(i, at));
                    store<T>(&target(i, k + at), scale * sum, features - k - at);
                    squares[v] += sum * sum;
                }
        }
        double total = 0;
        for (const Vector<T>& part : squares) total += sum_lanes<T>(part);
        return total;
    }
};

// Whether the rounding of terms with these squares could pass the bound on a gradient of this squared norm.
inline bool gradient_cancels(double squared_norm, double squared_terms) {
    return squared_terms * std::pow(tolerances.term_error, 2) > squared_norm * std::pow(tolerances.gradient_bound, 2);
}
