// What routes.py packs for each call. Arrays are contiguous, with the problems as their first axis.
#pragma once

#include "vectors.h"

struct Profile {
    char formula[24];
    double exponent, offset;
    Index order, squared, radial;
};

template <class Stored>
struct Rows {
    const Stored* data;
    Index count, features;

    // A tile that overhangs the last row repeats it.
    const Stored* operator[](Index row) const { return data + (row < count ? row : count - 1) * features; }
};

struct Problems {
    Profile profile;
    const void *a, *b;
    const double* rates;
    Index count, n, m, features, widths, float64;

    template <class Stored>
    Rows<Stored> set(int side, Index problem) const {
        const Index rows = side ? m : n;
        return {(const Stored*)(side ? b : a) + problem * rows * features, rows, features};
    }
};

// Null parts count as 1.
struct Weights {
    const double *left, *right;
    const Index *left_groups, *right_groups;
    const void* matrix;
    Index problem_stride, row_stride, float64;

    bool uniform() const { return !left && !matrix; }

    double entry(Index problem, Index i, Index j) const {
        const Index at = problem * problem_stride + i * row_stride + j;
        return float64 ? ((const double*)matrix)[at] : ((const float*)matrix)[at];
    }

    void fill_row(Index problem, Index i, Index n, Index m, double* out) const {
        const Index start = problem * problem_stride + i * row_stride;
        if (matrix && float64) return void(std::copy_n((const double*)matrix + start, m, out));
        if (matrix) return void(std::copy_n((const float*)matrix + start, m, out));
        if (!left) return void(std::fill_n(out, m, 1.0));
        const double own = left[problem * n + i];
        for (Index j = 0; j < m; ++j) out[j] = own * right[problem * m + j];
        if (!left_groups) return;
        const Index group = left_groups[problem * n + i];
        for (Index j = 0; j < m; ++j) out[j] *= right_groups[problem * m + j] == group;
    }
};

struct PairSum {
    Problems problems;
    Weights weights[3];  // aa, bb, ab
    double scales[3];
    double least_share;  // of its terms that a float32 gradient must keep
    double diagonal_mass, diagonal_gradient;
    Index self_pairs, float32;
    double least_total;
    Index float64_totals;
    void* totals;
    void* gradients[2];  // null unless wanted

    void set_total(Index problem, double total) const {
        total = total < least_total ? least_total : total;
        float64_totals ? ((double*)totals)[problem] = total : ((float*)totals)[problem] = total;
    }
};

struct Matrix {
    Problems problems;
    Index symmetric, float32;
    void* result;
};

struct Panel {
    const void* norms;
    const Index* anchors;
    const void *row_offsets, *column_offsets;
};

// Without `totals` it writes the profile to `target`; with them, C if there is a target.
struct Step {
    Problems problems;
    Panel left, right;
    Weights weights;
    double near, harmless;
    Index anchors, diagonal, self_pairs;
    const void* products;  // null asks for direct differences
    void* target;
    Index problem_stride, row_stride;
    double *totals, *row_sums, *column_sums;
};

struct Solve {
    const double *grams, *rhs;
    double* result;
    Index count, n, width;
    double ridge;
};
