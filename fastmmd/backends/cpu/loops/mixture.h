// A kernel and its slope along a row of t, with every width in one pass.
#pragma once

#include "arguments.h"
#include "elementary.h"
#include "formulas.h"

template <class T>
class Mixture {
public:
    Mixture(const Problems& problems, Index problem) : profile(problems.profile) {
        const double* rates = problems.rates + problem * problems.widths;
        std::vector<double> sorted(rates, rates + problems.widths);
        std::sort(sorted.begin(), sorted.end(), [](double x, double y) { return x < y || (x != x && y == y); });
        for (double rate : sorted) widths.push_back({T(rate), INFINITY, 0});
#define CHOOSE(NAME, VALUE, SLOPE) \
    if (!std::strcmp(profile.formula, #NAME)) run = &Mixture::sweep<&Mixture::NAME>;
        FORMULAS(CHOOSE)
        if (run == &Mixture::sweep<&Mixture::gaussian> && sorted.size() > 1) share_exponentials(sorted);
    }

    // All three rows are padded. `slopes` may be null.
    void operator()(const T* t, Index count, T* values, T* slopes) const { (this->*run)(t, count, values, slopes); }

    T largest_rate() const {
        return std::max_element(widths.begin(), widths.end(), [](auto x, auto y) { return x.rate < y.rate; })->rate;
    }

private:
    static constexpr Index GROUP = 4;  // vectors that are worked on together, to hide the series' latency
    using V = Vector<T>;
    struct Term {
        V value, slope;
    };
    struct Width {
        T rate;
        T invisible;    // t from which it is lost beside the widest
        int squarings;  // that turn the previous width's values into this one's
    };

    const Profile& profile;
    std::vector<Width> widths;
    void (Mixture::*run)(const T*, Index, T*, T*) const = nullptr;

#define DEFINE(NAME, VALUE, SLOPE)                                \
    INLINE static Term NAME(V u, T p, T c) {                      \
        const V r = root(u), e = exp2_flushed<T>(r * T(-LOG2_E)); \
        const V value = VALUE;                                    \
        return {value, SLOPE};                                    \
    }
    FORMULAS(DEFINE)

    // Halving σ raises a Gaussian to the fourth power, which costs far less than an exponential.
    void share_exponentials(const std::vector<double>& sorted) {
        constexpr int MOST_SQUARINGS = sizeof(T) == 4 ? 2 : 6;  // Each one doubles the rounding error.
        constexpr double LOST = sizeof(T) == 4 ? 18.5 : 37;     // e^−LOST is under the rounding error.
        int spent = 0;
        for (size_t index = 1; index < sorted.size(); ++index) {
            const double ratio = sorted[index] / sorted[index - 1];
            const int steps = std::abs(ratio - 4) < 1e-15 ? 2 : std::abs(ratio - 2) < 1e-15 ? 1 : 0;
            widths[index].squarings = spent + steps <= MOST_SQUARINGS ? steps : 0;
            spent = widths[index].squarings ? spent + steps : 0;
            widths[index].invisible = (LOST + std::log(sorted[index] / sorted[0])) / (sorted[index] - sorted[0]);
        }
    }

    template <Term (*FORMULA)(V, T, T)>
    void sweep(const T* t, Index count, T* values, T* slopes) const {
        constexpr bool GAUSSIAN = FORMULA == &Mixture::gaussian;
        const T p = profile.exponent, c = profile.offset;
        if (widths.size() == 1 && !profile.squared && !profile.order) {  // The usual case needs no sums.
            const T rate = widths[0].rate;
            for (Index at = 0; at < count; at += GROUP * LANES<T>) {
#pragma GCC unroll 4
                for (Index g = 0; g < GROUP; ++g) {
                    const Term term = FORMULA(load<T>(t + at + g * LANES<T>) * rate, p, c);
                    store<T>(values + at + g * LANES<T>, term.value);
                    if (slopes) store<T>(slopes + at + g * LANES<T>, rate * term.slope);
                }
            }
            return;
        }
        for (Index at = 0; at < count; at += GROUP * LANES<T>) {
            V value[GROUP] = {}, slope[GROUP] = {}, last[GROUP] = {};
            T nearest = 0;
            if (GAUSSIAN && widths.size() > 1) {
                auto least = [](auto x, auto y) { return x < y ? x : y; };
                V low = load<T>(t + at);
                for (Index g = 1; g < GROUP; ++g) low = least(low, load<T>(t + at + g * LANES<T>));
                nearest = fold_lanes<T>(low, least);
            }
            for (const Width& width : widths) {
                if (GAUSSIAN && nearest > width.invisible) break;
                if (GAUSSIAN && width.squarings) {
                    for (Index g = 0; g < GROUP; ++g) {
                        last[g] *= last[g];
                        if (width.squarings == 2) last[g] *= last[g];
                        value[g] += last[g], slope[g] -= width.rate * last[g];
                    }
                    continue;
                }
#pragma GCC unroll 4
                for (Index g = 0; g < GROUP; ++g) {
                    const Term term = FORMULA(load<T>(t + at + g * LANES<T>) * width.rate, p, c);
                    last[g] = term.value, value[g] += term.value, slope[g] += width.rate * term.slope;
                }
            }
            for (Index g = 0; g < GROUP; ++g) {
                if (profile.squared) slope[g] *= 2 * value[g], value[g] *= value[g];
                store<T>(values + at + g * LANES<T>, profile.order ? slope[g] : value[g]);
                if (slopes) store<T>(slopes + at + g * LANES<T>, slope[g]);
            }
        }
    }
};
