// The ridge solve of one system, in float64: a Cholesky factorisation and substitutions, a panel at a time.
#pragma once

#include "arguments.h"

// A matrix stored as panels of columns, so that each panel is contiguous.
struct Panels {
    static constexpr Index P = PANEL<double>;
    double* data;
    Index rows, columns;

    Panels(Scratch& scratch, Index rows, Index columns)
        : data(scratch.take<double>(rows * round_up(columns, P))), rows(rows), columns(columns) {}
    Matrix<double> at(Index column) const { return {data + column * rows, P}; }
    Index width(Index column) const { return std::min(P, columns - column); }

    void fill(Team& team, Matrix<double> source) const {
        team.for_ranges(columns, P,
                        [&](Index start, Index stop) { copy_matrix(source.from(0, start), rows, stop - start, at(start)); });
    }
    // With `upper`, only what lies on and above the diagonal of `source` is read.
    void fill_transposed(Team& team, const Panels& source, bool upper) const {
        team.for_ranges(columns, P, [&](Index start, Index stop) {
            for (Index row = upper ? start : 0; row < rows; row += P)
                copy_matrix(source.at(row).from(start, 0).transposed(), source.width(row), stop - start, at(start).from(row, 0));
        });
    }
};

// Solves for the rows of x from `top` to `bottom`, of which those from `first` to `last` are known already.
// `factor` holds these rows of the triangular matrix. `finish(i)` divides row i by its pivot.
template <class Finish>
void substitute(Matrix<double> factor, Matrix<double> x, Index width, Index top, Index bottom, Index first, Index last,
                bool forward, Finish finish) {
    for (Index k = first; k < last; k += 256)
        multiply_panel(factor.from(0, k), x.from(k, 0), bottom - top, width, std::min<Index>(256, last - k), x.from(top, 0),
                       Write::SUBTRACT);
    for (Index done = 0; done < bottom - top; ++done) {
        const Index i = forward ? top + done : bottom - 1 - done, from = forward ? top : i + 1;
        if (done) multiply_panel(factor.from(i - top, from), x.from(from, 0), 1, width, done, x.from(i, 0), Write::SUBTRACT);
        const double scale = 1 / finish(i);
        for (Index j = 0; j < width; j += LANES<double>) store<double>(&x(i, j), load<double>(&x(i, j)) * scale);
    }
}

// W = A − ridge · A² takes half the work of A K A, but errs as the square of K's size over the ridge, or as its inverse.
inline bool suits_inverse(const double* gram, Index n, double ridge) {
    double largest = 0;
    for (Index i = 0; i < n; ++i) {
        Vector<double> sum = {};
        for (Index j = 0; j < n; j += LANES<double>) sum += magnitude<double>(load<double>(gram + i * n + j, n - j));
        largest = std::max(largest, sum_lanes<double>(sum));
    }
    return largest < tolerances.most_condition * ridge && ridge < tolerances.most_condition * largest;
}

// The lower half of that W, from the lower half of A, which it completes.
inline void weights_from_inverse(Team& team, const Panels& inverse, double ridge, const Panels& result, Index step) {
    constexpr Index P = Panels::P, DEPTH = 256;
    const Index n = inverse.rows;
    team.for_ranges(n, P, [&](Index start, Index stop) {
        for (Index row = 0; row < start; row += P)
            copy_matrix(inverse.at(row).from(start, 0).transposed(), P, stop - start, inverse.at(start).from(row, 0));
    });
    team.for_ranges(n, step, [&](Index start, Index stop) {
        for (Index k = 0; k < n && !team.signals.should_stop(); k += DEPTH)
            for (Index top = start; top < n; top += P)
                for (Index column = start; column < stop && column <= top; column += P)
                    multiply_panel(inverse.at(top).from(k, 0).transposed(), inverse.at(column).from(k, 0), inverse.width(top),
                                   inverse.width(column), std::min(DEPTH, n - k), result.at(column).from(top, 0),
                                   k ? Write::ADD : Write::SET);
        for (Index column = start; column < stop; column += P)
            for (Index at = column * P; at < n * P; ++at)
                result.at(column).data[at] = inverse.at(column).data[at] - ridge * result.at(column).data[at];
    });
}

// Writes A · rhs for A = (K + ridge · I)⁻¹, or A K A if `rhs` is null. False if a finite K cannot be factored.
inline bool ridge_solve(Team& team, double* gram, Index n, double ridge, double* rhs, Index width, double* out) {
    constexpr Index P = Panels::P, GROUP = 4 * P;  // Panels that go together share each read of the factor.
    Scratch scratch;
    const Panels upper(scratch, n, n), lower(scratch, n, n), x(scratch, n, width);
    upper.fill(team, {gram, n});
    const bool by_inverse = !rhs && suits_inverse(gram, n, ridge);
    bool failed = false;
    for (Index top = 0; top < n && !failed; top += P) {  // K + ridge · I = UᵀU
        const Matrix<double> own = upper.at(top);
        const Index bottom = top + upper.width(top);
        substitute(own.transposed(), own, bottom - top, top, bottom, 0, top, true, [&](Index i) {
            failed |= !((own(i, i - top) += ridge) > 1e-16 * gram[i * n + i]);  // A smaller pivot is only rounding.
            return std::sqrt(own(i, i - top));
        });
        team.for_ranges(n - bottom, P, [&](Index start, Index stop) {
            substitute(own.transposed(), upper.at(bottom + start), stop - start, top, bottom, 0, top, true,
                       [&](Index i) { return own(i, i - top); });
        });
    }
    if (failed)
        return std::fill_n(out, n * width, NAN), !std::all_of(gram, gram + n * n, [](double k) { return std::isfinite(k); });
    lower.fill_transposed(team, upper, true);

    // A symmetric result is needed only on and below its diagonal. The identity stays zero above it on the way forward.
    enum Shape { ANY, SYMMETRIC, IDENTITY };
    const Index step = n < 512 ? P : GROUP;
    auto solve = [&](const Panels& columns, Shape shape) {
        team.for_ranges(width, step, [&](Index start, Index stop) {
            auto sweep = [&](Index top, bool forward) {
                const Matrix<double> factor = (forward ? upper : lower).at(top).transposed();
                const Index bottom = top + upper.width(top);
                const bool whole = forward ? shape != IDENTITY : shape == ANY;
                for (Index column = start; column < stop && (whole || column <= top); column += P)
                    substitute(factor, columns.at(column), columns.width(column), top, bottom,
                               !forward ? bottom
                               : whole  ? 0
                                        : column,
                               forward ? top : n, forward, [&](Index i) { return factor(i - top, i); });
            };
            for (Index top = 0; top < n && !team.signals.should_stop(); top += P) sweep(top, true);
            for (Index top = (n - 1) / P * P; top >= 0 && !team.signals.should_stop(); top -= P) sweep(top, false);
        });
    };
    const Panels result = rhs ? x : by_inverse ? upper : Panels(scratch, n, n);
    if (by_inverse) {
        team.for_ranges(n, P, [&](Index start, Index stop) {
            std::fill_n(&x.at(start)(start, 0), (n - start) * P, 0);
            for (Index i = start; i < stop; ++i) x.at(start)(i, i - start) = 1;
        });
        solve(x, IDENTITY);
        weights_from_inverse(team, x, ridge, result, step);
    } else {
        x.fill(team, {rhs ? rhs : gram, width});
        solve(x, ANY);
        if (!rhs) {  // Solving twice from one side keeps the null space of K exact, which a tiny ridge needs.
            result.fill_transposed(team, x, false);
            solve(result, SYMMETRIC);
        }
    }
    team.for_ranges(width, P, [&](Index start, Index stop) {
        const Matrix<double> panel = result.at(start);
        for (Index i = rhs ? 0 : start; i < n; ++i) std::copy_n(&panel(i, 0), stop - start, out + i * width + start);
        for (Index top = start; !rhs && top < n; top += P)
            for (Index j = start; j < stop; ++j)
                for (Index i = std::max(top, j + 1); i < std::min(n, top + P); ++i) out[j * n + i] = panel(i, j - start);
    });
    return true;
}
