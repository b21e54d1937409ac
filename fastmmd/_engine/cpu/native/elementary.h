// Exponentials, logarithms and powers of vectors.
#pragma once

#include "vectors.h"

constexpr double LOG2_E = 1.4426950408889634;

template <class T>
using Bits = Vector<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

// 2^x, where less(n) gives x − n. Results that could turn subnormal, and so slow, are 0.
template <class T, class Less>
INLINE inline Vector<T> exp2_flushed(Vector<T> x, Less less) {
    constexpr bool SINGLE = sizeof(T) == 4;
    constexpr int MANTISSA = SINGLE ? 23 : 52, BIAS = SINGLE ? 127 : 1023, DEGREE = SINGLE ? 6 : 13;
    constexpr T FLUSH = SINGLE ? -100 : -900;
    // Adding this rounds x to an integer, and leaves that integer's exponent field in the lowest bits.
    constexpr T ROUNDER = T(3ull << (MANTISSA - 1)) + BIAS;
    const auto lost = x < FLUSH;
    const Vector<T> rounded = x + ROUNDER, fraction = less(rounded - ROUNDER);
    // For float32, the series is a minimax fit, which spares a term of Taylor's. It is still exact at 0.
    double series[14] = {1, 0.693147182, 0.240226477, 0.0555033237, 0.00961843692, 0.00133988750, 0.000153533620};
    for (int power = 1; !SINGLE && power <= DEGREE; ++power) series[power] = series[power - 1] * 0.6931471805599453 / power;
    Vector<T> result = fraction * T(series[DEGREE]) + T(series[DEGREE - 1]);
    for (int power = DEGREE - 2; power >= 0; --power) result = result * fraction + T(series[power]);
    return lost ? 0 : result * Vector<T>(Bits<T>(rounded) << MANTISSA);
}

template <class T>
INLINE inline Vector<T> exp2_flushed(Vector<T> x) {
    return exp2_flushed<T>(x, [&](Vector<T> whole) INLINE { return x - whole; });
}

template <class T>
struct Logarithm {
    Vector<T> whole, fraction;
};

template <class T>
INLINE inline Logarithm<T> log2_positive(Vector<T> x) {
    constexpr bool SINGLE = sizeof(T) == 4;
    constexpr int MANTISSA = SINGLE ? 23 : 52, BIAS = SINGLE ? 127 : 1023, TERMS = SINGLE ? 5 : 11;
    // x = m · 2^e with m from √½ to √2, and ln m = 2 atanh(s).
    const Bits<T> field = Bits<T>(x * T(1.4142135623730951)) >> MANTISSA;
    const Vector<T> m = Vector<T>(Bits<T>(x) - ((field - BIAS) << MANTISSA)), s = (m - 1) / (m + 1);
    const Vector<T> whole = T(1ull << MANTISSA) + Vector<T>{};
    Vector<T> series = {};
    for (int term = TERMS - 1; term >= 0; --term) series = series * (s * s) + T(2 * LOG2_E / (2 * term + 1));
    return {Vector<T>(field | Bits<T>(whole)) - whole - BIAS, s * series + x * 0};  // The last term keeps a NaN.
}

// (x + lost)^exponent, where `lost` is what rounding took from x.
template <class T>
INLINE inline Vector<T> power(Vector<T> x, T exponent, Vector<T> lost = Vector<T>{}) {
    if (exponent == T(0.5)) return root(x);
    if (exponent == 1) return x;
    if (exponent == -1) return 1 / x;
    if (exponent == T(-0.5)) return 1 / root(x);
    // The logarithm's parts stay apart, as their rounded sum would lose digits with its size.
    const Logarithm<T> logarithm = log2_positive<T>(x);
    const Vector<T> rest = exponent * (logarithm.fraction + T(LOG2_E) * lost / x);
    const auto less = [&](Vector<T> whole) INLINE { return (exponent * logarithm.whole - whole) + rest; };
    return x == 0 ? 0 : exp2_flushed<T>(exponent * logarithm.whole + rest, less);
}

template <class T>
INLINE inline Vector<T> whole_power(Vector<T> x, int exponent) {
    Vector<T> result = 1 + Vector<T>{};
    while (exponent-- > 0) result *= x;
    return result;
}
