// What route.py packs for each call. Every field is 8 bytes wide, or a multiple of that.
#pragma once

#include "multiply.h"

// The thresholds of tolerances.py, and those of the "scale" rule in task.py.
struct Tolerances {
    double near_pair, near_pair_float64, harmless, cluster, nearer, least_size, most_size, gradient_bound, term_error,
        value_relative, value_absolute, value_error, alike, alike_dot, centred_share, diagonal_mass, diagonal_gradient,
        most_alignment, flat_share, most_condition, blind_below, blind_above, typical_distance;
};
inline Tolerances tolerances = {};

enum Rule : Index { GIVEN, MEAN, MEDIAN, SCALE };

struct Profile {
    char formula[24];
    double exponent, offset, flat_below;
    Index order, squared, radial, bounded, smooth;
};

// A few numbers for each problem. With a stride of 0, all problems share them.
struct Numbers {
    const double* data;
    Index stride;

    const double* of(Index problem) const { return data + problem * stride; }
};

// One or two sets under a kernel, for `batch` independent problems.
struct Sets {
    Profile profile;
    const char* data[2];  // (batch, rows, features); the second is null for a set against itself
    Numbers rates;
    double* resolved_rates;  // (batch, bandwidths): the rates over the square of the data's spread, if there is a rule
    Index batch, rows[2], features, bandwidths, float64, draws;
    Index draws_first;  // The second set and its gradient are (rows, batch, features).
    Rule rule;
    const double* row_weights[2];  // (batch, rows), or null: the rule passes over rows of weight zero

    Index item_bytes() const { return float64 ? 8 : 4; }
    Index total_rows() const { return rows[0] + (data[1] ? rows[1] : 0); }
    Index row_stride(int side) const { return (side && draws_first ? batch : 1) * features; }
    Index row_bytes(int side) const { return row_stride(side) * item_bytes(); }
    // Where a problem's row lies in a set, or in its gradient.
    Index offset(int side, Index problem, Index row = 0) const {
        return problem * (side && draws_first ? 1 : rows[side]) * features * item_bytes() + row * row_bytes(side);
    }
    const char* set(int side, Index problem, Index row = 0) const { return data[side] + offset(side, problem, row); }
};

// The weight of a pair is the product of whichever parts are given.
struct Weights {
    const double *left, *right;
    const std::int64_t *left_groups, *right_groups;
    char* dense;
    Index batch_stride, row_stride, column_stride, float64;

    template <class Use>
    void with_dense(Index problem, Use use) const {
        if (float64)
            use(Matrix<double>{(double*)dense + problem * batch_stride, row_stride, column_stride});
        else
            use(Matrix<float>{(float*)dense + problem * batch_stride, row_stride, column_stride});
    }
};

enum BlockKind { AA, BB, AB };

struct PairSumCall {
    Sets sets;
    Weights weights[3];
    double scales[3];
    double weight_sum;    // of all pairs; NaN if it is not known
    Index self_pairs[2];  // within each set
    Index per_bandwidth, nonnegative, guarded, symmetric_weights, float64_total, gradient_only;
    const double* bandwidth_weights;  // (batch, bandwidths) factors of the kernel's terms, or null
    char* distances;                  // that `matrix` kept, or null
    char *total, *gradients[2];

    void set_total(Index index, double value) const {
        if (nonnegative && value < 0) value = 0;
        float64_total ? ((double*)total)[index] = value : ((float*)total)[index] = value;
    }
};

// A pair sum whose weights are the W of these conditions.
struct ConditionedCall {
    PairSumCall sum;
    Sets conditions;
    Numbers ridge;
};

struct MatrixCall {
    Sets sets;
    char *values, *distances, *given_distances;  // (batch, n, m): the result, room to keep t, and t from an earlier call
};

struct ProductCall {
    Sets sets;
    char *vectors, *result;  // (batch, m, width) and (batch, n, width)
    Index width;
};

struct MarginsCall {
    Sets sets;
    Index self_pairs;
    double* sums[2];
};

struct DependenceCall {
    Sets sides[2];
    Index unbiased, normalised;
    char *total, *gradients[2];
};

struct SolveCall {
    double *grams, *rhs, *result;
    Index batch, n, width;
    Numbers ridge;
};

struct MultiplyCall {
    char *left, *right, *result;
    Index left_strides[3], right_strides[3], batch, rows, columns, depth, float64;
};

// The bits of what a call returns.
enum Status { USED_FLOAT64 = 1, USED_ANCHORS = 2, USED_SHORTCUT = 4, USED_LANES = 8, SINGULAR = 16, NO_MEMORY = 32 };
