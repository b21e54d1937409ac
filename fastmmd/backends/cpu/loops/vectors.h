// SIMD vectors as wide as the instruction set that this build is for.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>
#include <vector>

#define INLINE __attribute__((always_inline))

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
    typedef Stored Unaligned __attribute__((vector_size(sizeof stored), aligned(sizeof(Stored))));
    if (available >= LANES<T>)  // After a memcpy, the compiler would read every field and pointer again.
        *reinterpret_cast<Unaligned*>(target) = stored;
    else if (available > 0)
        std::memcpy(target, &stored, available * sizeof(Stored));
}

template <class T, int BYTES = VECTOR_BYTES, class Join>
inline T fold_lanes(Vector<T, BYTES> values, Join join) {
    if constexpr (BYTES == 2 * sizeof(T)) {
        return join(values[0], values[1]);
    } else {
        Vector<T, BYTES / 2> halves[2];
        std::memcpy(halves, &values, BYTES);
        return fold_lanes<T, BYTES / 2>(join(halves[0], halves[1]), join);
    }
}

template <class T>
inline T sum_lanes(Vector<T> values) {
    return fold_lanes<T>(values, [](auto first, auto second) { return first + second; });
}

#ifdef __AVX512F__
inline Vector<float> root(Vector<float> x) { return _mm512_sqrt_ps(x); }
inline Vector<double> root(Vector<double> x) { return _mm512_sqrt_pd(x); }
template <class Mask>
inline bool all_lanes(Mask mask) {
    return _mm512_movepi32_mask(__m512i(mask)) == 0xffff;
}
template <>
inline Vector<double> load<double, float>(const float* source, Index available) {
    return _mm512_cvtps_pd(_mm256_maskz_loadu_ps((1 << std::clamp<Index>(available, 0, 8)) - 1, source));
}
template <>
inline Vector<float> load<float, float>(const float* source, Index available) {
    if (available >= 16) return _mm512_loadu_ps(source);
    return _mm512_maskz_loadu_ps((1 << std::max<Index>(available, 0)) - 1, source);
}
#else
inline Vector<float> root(Vector<float> x) { return _mm256_sqrt_ps(x); }
inline Vector<double> root(Vector<double> x) { return _mm256_sqrt_pd(x); }
template <class Mask>
inline bool all_lanes(Mask mask) {
    return _mm256_movemask_ps(__m256(mask)) == 0xff;
}
template <>
inline Vector<double> load<double, float>(const float* source, Index available) {
    if (available >= 4) return _mm256_cvtps_pd(_mm_loadu_ps(source));
    const __m128i mask = _mm_cmpgt_epi32(_mm_set1_epi32(std::max<Index>(available, 0)), _mm_setr_epi32(0, 1, 2, 3));
    return _mm256_cvtps_pd(_mm_maskload_ps(source, mask));
}
template <>
inline Vector<float> load<float, float>(const float* source, Index available) {
    if (available >= 8) return _mm256_loadu_ps(source);
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(source, _mm256_cmpgt_epi32(_mm256_set1_epi32(std::max<Index>(available, 0)), lanes));
}
#endif

constexpr Index PADDING = 64;  // A row of this many more numbers can be worked on in whole vectors.

// Starts on a cache line, as a vector that straddles two costs double. Numbers are left unset unless a value is given.
template <class T>
struct LineAllocator {
    using value_type = T;
    static constexpr std::align_val_t LINE{64};

    T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), LINE)); }
    void deallocate(T* data, size_t) { ::operator delete(data, LINE); }
    void construct(T*) {}
    bool operator==(LineAllocator) const { return true; }
};
template <class T>
using Buffer = std::vector<T, LineAllocator<T>>;

constexpr Index round_up(Index count, Index multiple) { return (count + multiple - 1) / multiple * multiple; }

// Subnormal numbers are slow on many processors, and too small to matter. This thread treats them as 0.
struct FlushSubnormals {
    const unsigned before = _mm_getcsr();
    FlushSubnormals() { _mm_setcsr(before | 0x8040); }
    ~FlushSubnormals() { _mm_setcsr(before); }
};

// Runs `work` on each thread of a team. Waking the other threads costs as much as a small job.
template <class Work>
void in_team(Index cost, int threads, Work work) {
#pragma omp parallel num_threads(cost < 1 << 16 ? 1 : threads)
    {
        FlushSubnormals flush;
        work();
    }
}

// Calls work(problem, threads): many problems side by side, and a few each with all threads.
template <class Work>
void each_problem(Index problems, int threads, Work work) {
    if (problems < 2 * threads) {
        for (Index problem = 0; problem < problems; ++problem) work(problem, threads);
        return;
    }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index problem = 0; problem < problems; ++problem) work(problem, 1);
}
