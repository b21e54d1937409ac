// The middle of some distances.
#pragma once

#include <limits>

#include "vectors.h"

// The mean of the roots of the values at two ranks, which are equal or neighbours. No value is negative, and `values`
// has room for one more vector. Such numbers order as their bits do, so counting finds a threshold between the ranks,
// with none of the mispredicted branches that `std::nth_element` spends most of its time on.
template <class T>
double mean_root_at(T* values, Index count, Index lower, Index upper) {
    store<T>(values + count, broadcast<T>(INFINITY));
    auto neighbours_of = [&](T threshold) {  // the largest value up to it, and the least above
        Vector<T> under = {}, over = broadcast<T>(INFINITY);
        for (Index at = 0; at < count; at += LANES<T>) {
            const Vector<T> value = load<T>(values + at), low = value <= threshold ? value : 0;
            const Vector<T> high = value > threshold ? value : T(INFINITY);
            under = low > under ? low : under, over = high < over ? high : over;
        }
        return std::pair(fold_lanes<T>(under, [](auto x, auto y) { return x > y ? x : y; }),
                         fold_lanes<T>(over, [](auto x, auto y) { return x < y ? x : y; }));
    };
    auto count_up_to = [&](T threshold) -> Index {
        Mask<T> counts = {};
        for (Index at = 0; at < count; at += LANES<T>) counts -= load<T>(values + at) <= threshold;
        return sum_lanes<Integer<T>>(counts);
    };
    const T least = neighbours_of(-1).second + 0, largest = neighbours_of(std::numeric_limits<T>::max()).first;
    Index reached = count_up_to(largest);
    if (reached <= lower) return INFINITY;
    // At most `lower` values are under `low`, and `reached`, which is more, are up to `high`.
    auto low = __builtin_bit_cast(Integer<T>, least), high = __builtin_bit_cast(Integer<T>, largest);
    while (low < high && reached > lower + 1) {
        const Integer<T> middle = low + (high - low) / 2;
        const Index within = count_up_to(__builtin_bit_cast(T, middle));
        if (within > lower)
            high = middle, reached = within;
        else
            low = middle + 1;
    }
    const auto [first, next] = neighbours_of(__builtin_bit_cast(T, high));
    return (std::sqrt(double(first)) + std::sqrt(double(reached > upper ? first : next))) / 2;
}
