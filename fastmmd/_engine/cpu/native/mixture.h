// A kernel and its slope along a row of t, with every bandwidth in one pass.
#pragma once

#include <string_view>

#include "arguments.h"
#include "elementary.h"

// φ(u) and φ′(u) of each formula in kernels.py. They may use r = √u, e = exp(−r), p and the offset c.
#define FORMULAS(LINE)                                                             \
    LINE(squared_distance, u, 1 + 0 * u)                                           \
    LINE(gaussian, exp2_flushed<T>(u * T(-LOG2_E)), -value)                        \
    LINE(laplace, e, u == 0 ? 0 : -e / (2 * r))                                    \
    LINE(matern32, (1 + r) * e, -e / 2)                                            \
    LINE(matern52, (1 + r + u * T(1. / 3)) * e, (1 + r) * e * T(-1. / 6))          \
    LINE(rational, power<T>(1 + u, p, u - ((1 + u) - 1)), p* value / (1 + u))      \
    LINE(energy, -power<T>(u, p), p == 1 ? 0 * u - 1 : u == 0 ? 0 : p * value / u) \
    LINE(polynomial, whole_power<T>(u + c, p), p* whole_power<T>(u + c, p - 1))

template <class T>
class Mixture {
public:
    static constexpr Index GROUP = 4;  // vectors that are worked on together, to hide the series' latency

    // With `shifted`, the values are k − k(0), which keeps the digits of a kernel that is nearly flat.
    Mixture(const Profile& profile, const double* rates, Index count, const double* mix = nullptr, bool shifted = false)
        : profile(profile), shifted(shifted), mixes_squares(mix && profile.squared) {
        for (Index index = 0; index < count; ++index) terms.push_back({T(rates[index]), T(mix ? mix[index] : 1)});
        if (!mix)
            std::sort(terms.begin(), terms.end(),
                      [](Term x, Term y) { return x.rate < y.rate || (x.rate != x.rate && y.rate == y.rate); });
#define CHOOSE(NAME, VALUE, SLOPE) \
    if (!std::strcmp(profile.formula, #NAME)) run = &Mixture::evaluate<&Mixture::NAME, std::string_view(#NAME) == "gaussian">;
        FORMULAS(CHOOSE)
        if (!mix && !std::strcmp(profile.formula, "gaussian")) share_exponentials();
        plain = count == 1 && !mix && !shifted && !profile.squared && !profile.order;
        if (shifted) {
            T zeros[GROUP * LANES<T>] = {}, values[GROUP * LANES<T>], slopes[GROUP * LANES<T>];
            (*this)(zeros, 1, values, slopes);
            slope_at_zero = slopes[0];
            flat_below = profile.flat_below / *std::max_element(rates, rates + count);
        }
    }

    // All three rows have room for whole groups of vectors. `slopes` may be null.
    void operator()(const T* t, Index count, T* values, T* slopes) const { (this->*run)(t, count, values, slopes); }

private:
    using V = Vector<T>;
    struct ValueAndSlope {
        V value, slope;
    };
    struct Term {
        T rate, factor;
        T invisible = INFINITY;  // the t from which it is lost beside the widest
        int squarings = 0;       // that turn the previous term's values into this one's
    };

    const Profile& profile;
    const bool shifted, mixes_squares;  // The factors are then those of each bandwidth's square.
    bool plain;
    T slope_at_zero = 0, flat_below = 0;
    std::vector<Term> terms;
    void (Mixture::*run)(const T*, Index, T*, T*) const = nullptr;

#define DEFINE(NAME, VALUE, SLOPE)                                                 \
    INLINE static ValueAndSlope NAME(V u, T p, T c) {                              \
        [[maybe_unused]] const V r = root(u), e = exp2_flushed<T>(r * T(-LOG2_E)); \
        const V value = VALUE;                                                     \
        return {value, SLOPE};                                                     \
    }
    FORMULAS(DEFINE)

    // Halving σ raises a Gaussian to the fourth power, which costs far less than an exponential.
    void share_exponentials() {
        constexpr int MOST_SQUARINGS = 2;                    // Each one doubles the rounding error.
        constexpr double LOST = sizeof(T) == 4 ? 18.5 : 37;  // e^−LOST is under the rounding error.
        int spent = 0;
        for (size_t index = 1; index < terms.size(); ++index) {
            Term& term = terms[index];
            const T ratio = term.rate / terms[index - 1].rate;
            const int steps = ratio == 4 ? 2 : ratio == 2 ? 1 : 0;
            term.squarings = spent + steps <= MOST_SQUARINGS ? steps : 0;
            spent = term.squarings ? spent + steps : 0;
            if (!shifted) term.invisible = (LOST + std::log(term.rate / terms[0].rate)) / (term.rate - terms[0].rate);
        }
    }

    template <ValueAndSlope (*FORMULA)(V, T, T), bool GAUSSIAN>
    void evaluate(const T* t, Index count, T* values, T* slopes) const {
        const T p = profile.exponent, c = profile.offset, shift = shifted;
        if (plain) {
            const T rate = terms[0].rate;
            for (Index at = 0; at < count; at += LANES<T>) {
                const ValueAndSlope term = FORMULA(load<T>(t + at) * rate, p, c);
                store<T>(values + at, term.value);
                if (slopes) store<T>(slopes + at, rate * term.slope);
            }
            return;
        }
        for (Index at = 0; at < count; at += GROUP * LANES<T>) {
            V argument[GROUP], value[GROUP] = {}, slope[GROUP] = {}, last[GROUP] = {};
            UNROLL for (Index g = 0; g < GROUP; ++g)  // What lies beyond `count` must not affect `nearest`.
                argument[g] = load<T>(t + (at + g * LANES<T> < count ? at + g * LANES<T> : at));
            T nearest = 0;
            if (GAUSSIAN && !shifted && terms.size() > 1) {
                // Starting from infinity passes over a NaN, which would hide the lanes that it is compared with.
                auto least = [](auto x, auto y) { return x < y ? x : y; };
                V lanes = broadcast<T>(INFINITY);
                UNROLL for (Index g = 0; g < GROUP; ++g) lanes = least(argument[g], lanes);
                nearest = fold_lanes<T>(lanes, least);
            }
            for (const Term& term : terms) {
                if (GAUSSIAN && nearest > term.invisible) break;
                if (GAUSSIAN && term.squarings) {
                    UNROLL for (Index g = 0; g < GROUP; ++g) {
                        last[g] *= last[g];
                        if (term.squarings == 2) last[g] *= last[g];
                        value[g] += last[g] - shift, slope[g] -= term.rate * last[g];
                    }
                    continue;
                }
                UNROLL for (Index g = 0; g < GROUP; ++g) {
                    ValueAndSlope one = FORMULA(argument[g] * term.rate, p, c);
                    if (mixes_squares) one = {one.value * one.value, 2 * one.value * one.slope};
                    last[g] = one.value;
                    value[g] += term.factor * (one.value - shift), slope[g] += term.factor * term.rate * one.slope;
                }
            }
            UNROLL for (Index g = 0; g < GROUP; ++g) {
                if (shifted && sizeof(T) == 4)  // So near 0, the trapezoid rule keeps more digits than k − k(0).
                    value[g] = argument[g] < flat_below ? argument[g] * (slope[g] + slope_at_zero) / 2 : value[g];
                if (profile.squared && !mixes_squares) slope[g] *= 2 * value[g], value[g] *= value[g];
                store<T>(values + at + g * LANES<T>, profile.order ? slope[g] : value[g]);
                if (slopes) store<T>(slopes + at + g * LANES<T>, slope[g]);
            }
        }
    }
};
