// A kernel and its slope along a row of t, with every bandwidth in one pass.
#pragma once

#include "arguments.h"
#include "elementary.h"

// What a formula is a function of. ROOTED ones take x = √u, so that all bandwidths share one root of t, and the others
// x = u. All but PLAIN ones are given e = exp(−x). The slope of a CUSP is still to be divided by x.
enum Family { PLAIN, DECAYING, ROOTED, CUSP };

// φ(u) and φ′(u) of each formula in kernels.py, with its exponent p and its offset c.
#define FORMULAS(LINE)                                                                                           \
    LINE(squared_distance, PLAIN, x, 1 + 0 * x)                                                                  \
    LINE(gaussian, DECAYING, e, -e)                                                                              \
    LINE(laplace, CUSP, e, e* T(-0.5))                                                                           \
    LINE(matern32, ROOTED, e + x * e, e * T(-0.5))                                                               \
    LINE(matern52, ROOTED, (1 + x + x * x * T(1. / 3)) * e, (1 + x) * e * T(-1. / 6))                            \
    LINE(rational, PLAIN, power<T>(1 + x, p, x - ((1 + x) - 1)), p == -1 ? -value * value : p * value / (1 + x)) \
    LINE(energy, PLAIN, -power<T>(x, p), p == 1 ? 0 * x - 1 : x == 0 ? 0 : p * value / x)                        \
    LINE(polynomial, PLAIN, whole_power<T>(x + c, p), p* whole_power<T>(x + c, p - 1))

template <class T>
class Mixture {
public:
    static constexpr Index GROUP = 4;  // vectors that are worked on together, to hide the series' latency

    // With `shifted`, the values are k − k(0), which keeps the digits of a kernel that is nearly flat.
    Mixture(const Profile& profile, const double* rates, Index count, const double* weights = nullptr, bool shifted = false)
        : profile(profile), shifted(shifted), weighs_squares(weights && profile.squared) {
        Family family = PLAIN;
#define CHOOSE(NAME, FAMILY, VALUE, SLOPE) \
    if (!run && !std::strcmp(profile.formula, #NAME)) run = &Mixture::evaluate<&Mixture::NAME, FAMILY>, family = FAMILY;
        FORMULAS(CHOOSE)
        terms.reserve(count);
        for (Index index = 0; index < count; ++index) {
            const double scale = family >= ROOTED ? std::sqrt(rates[index]) : rates[index], factor = weights ? weights[index] : 1;
            terms.push_back({T(scale), T(-LOG2_E * scale), T(factor), T(factor * (family == CUSP ? scale : rates[index]))});
        }
        if (family != PLAIN && count > 1) share_exponentials(family == DECAYING && !weights && !shifted);
        plain = count == 1 && !weights && !shifted && !profile.squared && !profile.order;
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
        T scale, decay;  // of t or of its root: to x, and to the binary logarithm of e
        T factor, slope_factor;
        T invisible = INFINITY;  // the t from which it is lost beside the widest
        int squarings = 0;       // that turn the previous term's e into this one's
    };

    const Profile& profile;
    const bool shifted, weighs_squares;  // The factors are then those of each bandwidth's square.
    bool plain, drops_terms = false;
    T slope_at_zero = 0, flat_below = 0;
    std::vector<Term> terms;
    void (Mixture::*run)(const T*, Index, T*, T*) const = nullptr;

#define DEFINE(NAME, FAMILY, VALUE, SLOPE)                                                                    \
    INLINE static ValueAndSlope NAME(V x, [[maybe_unused]] V e, [[maybe_unused]] T p, [[maybe_unused]] T c) { \
        const V value = VALUE;                                                                                \
        return {value, SLOPE};                                                                                \
    }
    FORMULAS(DEFINE)

    // Doubling a term's scale squares its e, which costs far less than an exponential. So the terms are put in chains.
    void share_exponentials(bool may_drop_terms) {
        constexpr int MOST_SQUARINGS = 2;                    // Each one doubles the rounding error.
        constexpr double LOST = sizeof(T) == 4 ? 18.5 : 37;  // e^−LOST is under the rounding error.
        std::sort(terms.begin(), terms.end(),
                  [](Term x, Term y) { return x.scale < y.scale || (x.scale != x.scale && y.scale == y.scale); });
        int spent = 0;
        for (auto term = terms.begin() + 1; term != terms.end(); ++term) {
            auto steps_to = [&](const Term& next) {
                return next.scale == 2 * term[-1].scale ? 1 : next.scale == 4 * term[-1].scale ? 2 : 0;
            };
            const auto next = std::find_if(
                term, terms.end(), [&](const Term& each) { return steps_to(each) && spent + steps_to(each) <= MOST_SQUARINGS; });
            if (next != terms.end()) next->squarings = steps_to(*next), std::rotate(term, next, next + 1);
            spent = term->squarings ? spent + term->squarings : 0;
            if (may_drop_terms)
                term->invisible = (LOST + std::log(term->scale / terms[0].scale)) / (term->scale - terms[0].scale);
        }
        drops_terms = may_drop_terms;
    }

    template <ValueAndSlope (*FORMULA)(V, V, T, T), Family FAMILY>
    void evaluate(const T* t, Index count, T* values, T* slopes) const {
        const T p = profile.exponent, c = profile.offset, shift = shifted;
        auto over_root = [](V slope, V root) INLINE { return FAMILY != CUSP ? slope : root == 0 ? 0 : slope / root; };
        if (plain) {
            const Term term = terms[0];
            for (Index at = 0; at < count; at += LANES<T>) {
                const V base = FAMILY >= ROOTED ? root(load<T>(t + at)) : load<T>(t + at);
                const ValueAndSlope one = FORMULA(base * term.scale, exp2_flushed<T>(base * term.decay), p, c);
                store<T>(values + at, one.value);
                if (slopes) store<T>(slopes + at, over_root(term.slope_factor * one.slope, base));
            }
            return;
        }
        const bool wants_slopes = slopes || profile.order || shifted;
        for (Index at = 0; at < count; at += GROUP * LANES<T>) {
            V argument[GROUP], base[GROUP], value[GROUP] = {}, slope[GROUP] = {}, e[GROUP] = {};
            UNROLL for (Index g = 0; g < GROUP; ++g) {  // What lies beyond `count` must not affect `nearest`.
                argument[g] = load<T>(t + (at + g * LANES<T> < count ? at + g * LANES<T> : at));
                base[g] = FAMILY >= ROOTED ? root(argument[g]) : argument[g];
            }
            T nearest = 0;
            if (FAMILY == DECAYING && drops_terms) {
                // Starting from infinity passes over a NaN, which would hide the lanes that it is compared with.
                auto least = [](auto x, auto y) { return x < y ? x : y; };
                V lanes = broadcast<T>(INFINITY);
                UNROLL for (Index g = 0; g < GROUP; ++g) lanes = least(argument[g], lanes);
                nearest = fold_lanes<T>(lanes, least);
            }
            for (const Term& term : terms) {
                if (FAMILY == DECAYING && nearest > term.invisible) continue;  // So is the rest of its chain.
                if (FAMILY != PLAIN && !term.squarings)
                    UNROLL for (Index g = 0; g < GROUP; ++g) e[g] = exp2_flushed<T>(base[g] * term.decay);
                for (int done = 0; FAMILY != PLAIN && done < term.squarings; ++done)
                    UNROLL for (Index g = 0; g < GROUP; ++g) e[g] *= e[g];
                if (!shifted && !weighs_squares) {
                    UNROLL for (Index g = 0; g < GROUP; ++g) {
                        const ValueAndSlope one = FORMULA(base[g] * term.scale, e[g], p, c);
                        value[g] += term.factor * one.value, slope[g] += term.slope_factor * one.slope;
                    }
                    continue;
                }
                UNROLL for (Index g = 0; g < GROUP; ++g) {
                    ValueAndSlope one = FORMULA(base[g] * term.scale, e[g], p, c);
                    if (weighs_squares) one = {one.value * one.value, 2 * one.value * one.slope};
                    value[g] += term.factor * (one.value - shift), slope[g] += term.slope_factor * one.slope;
                }
            }
            UNROLL for (Index g = 0; g < GROUP; ++g) {
                if (wants_slopes) slope[g] = over_root(slope[g], base[g]);
                if (shifted && sizeof(T) == 4)  // So near 0, the trapezoid rule keeps more digits than k − k(0).
                    value[g] = argument[g] < flat_below ? argument[g] * (slope[g] + slope_at_zero) / 2 : value[g];
                if (profile.squared && !weighs_squares) slope[g] *= 2 * value[g], value[g] *= value[g];
                store<T>(values + at + g * LANES<T>, profile.order ? slope[g] : value[g]);
                if (slopes) store<T>(slopes + at + g * LANES<T>, slope[g]);
            }
        }
    }
};
