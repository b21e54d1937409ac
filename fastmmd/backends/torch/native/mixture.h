// Every bandwidth of the kernel in one pass over the distances.
#pragma once

#include "vectors.h"

// 2^x for x ≤ 0. Results that could turn subnormal, and so slow, are 0.
template <class T>
inline Vector<T> exp2_flushed(Vector<T> x) {
    constexpr bool SINGLE = sizeof(T) == 4;
    constexpr int MANTISSA = SINGLE ? 23 : 52, BIAS = SINGLE ? 127 : 1023, DEGREE = SINGLE ? 7 : 13;
    constexpr T FLUSH = SINGLE ? -100 : -900;
    using Bits = Vector<std::conditional_t<SINGLE, std::uint32_t, std::uint64_t>>;
    // Adding this rounds x to an integer, and leaves that integer's exponent field in the lowest bits.
    constexpr T ROUNDER = T(3ull << (MANTISSA - 1)) + BIAS;
    const auto lost = x < FLUSH;
    x = lost ? 0 : x;
    const Vector<T> rounded = x + ROUNDER, fraction = x - (rounded - ROUNDER);
    double taylor[DEGREE + 1] = {1};
    for (int power = 1; power <= DEGREE; ++power) taylor[power] = taylor[power - 1] * 0.6931471805599453 / power;
    Vector<T> result = fraction * T(taylor[DEGREE]) + T(taylor[DEGREE - 1]);
    for (int power = DEGREE - 2; power >= 0; --power) result = result * fraction + T(taylor[power]);
    return lost ? 0 : result * Vector<T>(Bits(rounded) << MANTISSA);
}

struct Mixture {
    const double* gammas;
    const double* factors;  // may be null
    Index count;
};

constexpr Index GROUP = REGISTERS / 8;  // vectors that are worked on together, to hide the series' latency

template <class T>
struct Terms {
    Vector<T> plain[GROUP] = {}, scaled[GROUP] = {};  // Σ k, and Σ factor · k

    __attribute__((always_inline)) Terms(Mixture mixture, const T* distances, Index available) {
        Vector<T> squares[GROUP];
        for (Index g = 0; g < GROUP; ++g) squares[g] = load<T>(distances + g * LANES<T>, available - g * LANES<T>);
        for (Index index = 0; index < mixture.count; ++index) {
            const T rate = -1.4426950408889634 * mixture.gammas[index];
            const T factor = mixture.factors ? mixture.factors[index] : 0;
            for (Index g = 0; g < GROUP; ++g) {
                const Vector<T> k = exp2_flushed<T>(squares[g] * rate);
                plain[g] += k;
                scaled[g] += k * factor;
            }
        }
    }
};

// Overwrites squared distances with the kernel's values.
inline void apply_kernel(Mixture mixture, double* row, Index count) {
    for (Index at = 0; at < count;) {
        const Terms<double> terms(mixture, row + at, count - at);
        for (Index g = 0; g < GROUP; ++g, at += LANES<double>) store<double>(row + at, terms.plain[g], count - at);
    }
}

// Returns Σ w · k over a row. Given factors, overwrites its distances with w · Σ factor · k. Null weights are 1.
template <class T>
double weigh_row(Mixture mixture, T* row, const T* weights, Index count) {
    T ones[LANES<T>];
    std::fill_n(ones, LANES<T>, 1);
    Vector<double> total = {};
    for (Index at = 0; at < count;) {
        const Terms<T> terms(mixture, row + at, count - at);
        Vector<T> sums = {};
        for (Index g = 0; g < GROUP; ++g, at += LANES<T>) {
            const Vector<T> weight = load<T>(weights ? weights + at : ones, count - at);
            sums += weight * terms.plain[g];
            if (mixture.factors) store<T>(row + at, weight * terms.scaled[g], count - at);
        }
        for (Index lane = 0; lane < LANES<T>; lane += LANES<double>) total += load<double>((const T*)&sums + lane);
    }
    return sum_lanes<double>(total);
}
