// SIMD vectors as wide as the instruction set that this build is for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

using Index = std::int64_t;

#ifdef __AVX512F__
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#endif

template <class T, int BYTES>
struct VectorOf {
    typedef T type __attribute__((vector_size(BYTES)));
};
template <class T, int BYTES = VECTOR_BYTES>
using Vector = typename VectorOf<T, BYTES>::type;
template <class T>
constexpr Index LANES = VECTOR_BYTES / sizeof(T);

// Reads up to `available` numbers as T. The other lanes are zero.
template <class T, class Stored>
inline Vector<T> load(const Stored* source, Index available = LANES<T>) {
    Vector<Stored, LANES<T> * sizeof(Stored)> stored = {};
    if (available >= LANES<T>)
        std::memcpy(&stored, source, sizeof stored);
    else if (available > 0)
        std::memcpy(&stored, source, available * sizeof(Stored));
    return __builtin_convertvector(stored, Vector<T>);
}

template <class T, class Stored>
inline void store(Stored* target, Vector<T> values, Index available = LANES<T>) {
    auto stored = __builtin_convertvector(values, Vector<Stored, LANES<T> * sizeof(Stored)>);
    if (available >= LANES<T>)
        std::memcpy(target, &stored, sizeof stored);
    else if (available > 0)
        std::memcpy(target, &stored, available * sizeof(Stored));
}

template <class T, int BYTES = VECTOR_BYTES>
inline T sum_lanes(Vector<T, BYTES> values) {
    if constexpr (BYTES == 2 * sizeof(T)) {
        return values[0] + values[1];
    } else {
        Vector<T, BYTES / 2> halves[2];
        std::memcpy(halves, &values, BYTES);
        return sum_lanes<T, BYTES / 2>(halves[0] + halves[1]);
    }
}

// Waking the other threads costs as much as a small job.
inline int threads_for(Index work, int threads) { return work < 1 << 18 ? 1 : threads; }
