// SIMD vectors as wide as the instruction set of this build. Everything that names a processor is here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int VECTOR_BYTES = 16, REGISTERS = 32;
#else
#error "the loops need AVX2, AVX-512 or NEON"
#endif

#define INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = std::int64_t;

template <class T, int BYTES>
struct VectorOf {
    typedef T type __attribute__((vector_size(BYTES)));
    typedef T unaligned __attribute__((vector_size(BYTES), aligned(sizeof(T))));
};
template <class T, int BYTES = VECTOR_BYTES>
using Vector = typename VectorOf<T, BYTES>::type;
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Mask = Vector<Integer<T>>;
template <class T>
constexpr Index LANES = VECTOR_BYTES / sizeof(T);

constexpr Index ceil_div(Index count, Index step) { return (count + step - 1) / step; }
constexpr Index round_up(Index count, Index multiple) { return ceil_div(count, multiple) * multiple; }

// Calls visit(width, first) to cover a range in steps of WIDTH, and the rest in smaller powers of two.
template <int WIDTH, class Visit>
INLINE inline void in_steps(Index first, Index stop, Visit visit) {
    for (; first + WIDTH <= stop; first += WIDTH) visit(std::integral_constant<int, WIDTH>(), first);
    if constexpr (WIDTH > 1) in_steps<WIDTH / 2>(first, stop, visit);
}

template <class T>
INLINE inline Vector<T> broadcast(T value) {
    return value - Vector<T>{};
}

// Reads up to `available` numbers as T. The other lanes are zero.
template <class T, class Stored>
INLINE inline Vector<T> load(const Stored* source, Index available = LANES<T>) {
    using Narrow = VectorOf<Stored, LANES<T> * sizeof(Stored)>;
    typename Narrow::type stored = {};
    if (available >= LANES<T>)
        stored = *reinterpret_cast<const typename Narrow::unaligned*>(source);
    else
        for (Index lane = 0; lane < available; ++lane) stored[lane] = source[lane];
    return __builtin_convertvector(stored, Vector<T>);
}

template <class T, class Stored>
INLINE inline void store(Stored* target, Vector<T> values, Index available = LANES<T>) {
    using Narrow = VectorOf<Stored, LANES<T> * sizeof(Stored)>;
    const auto stored = __builtin_convertvector(values, typename Narrow::type);
    if (available >= LANES<T>)
        *reinterpret_cast<typename Narrow::unaligned*>(target) = stored;
    else
        for (Index lane = 0; lane < available; ++lane) target[lane] = stored[lane];
}

template <class T>
INLINE inline Vector<T> lane_numbers() {
    Vector<T> numbers = {};
    UNROLL for (int lane = 0; lane < LANES<T>; ++lane) numbers[lane] = lane;
    return numbers;
}

template <class T, int BYTES = VECTOR_BYTES, class Join>
INLINE inline T fold_lanes(Vector<T, BYTES> values, Join join) {
    if constexpr (BYTES == 2 * sizeof(T)) {
        return join(T(values[0]), T(values[1]));
    } else {
        Vector<T, BYTES / 2> halves[2];
        std::memcpy(halves, &values, BYTES);
        return fold_lanes<T, BYTES / 2>(join(halves[0], halves[1]), join);
    }
}

template <class T>
INLINE inline T sum_lanes(Vector<T> values) {
    return fold_lanes<T>(values, [](auto first, auto second) { return first + second; });
}

// The lanes of one half of `first` and of `second`, in turn.
template <class T, int HALF, std::size_t... LANE>
INLINE inline Vector<T> interleave(Vector<T> first, Vector<T> second, std::index_sequence<LANE...>) {
#ifdef __clang__
    return __builtin_shufflevector(first, second, (LANE / 2 + LANE % 2 * LANES<T> + HALF * LANES<T> / 2)...);
#else
    return __builtin_shuffle(first, second, Mask<T>{(LANE / 2 + LANE % 2 * LANES<T> + HALF * LANES<T> / 2)...});
#endif
}

template <class T>
INLINE inline void transpose(Vector<T> (&square)[LANES<T>]) {
    constexpr auto EVERY = std::make_index_sequence<LANES<T>>();
    UNROLL for (int round = 1; round < LANES<T>; round *= 2) {
        Vector<T> next[LANES<T>];
        UNROLL for (int row = 0; row < LANES<T> / 2; ++row) {
            next[2 * row] = interleave<T, 0>(square[row], square[row + LANES<T> / 2], EVERY);
            next[2 * row + 1] = interleave<T, 1>(square[row], square[row + LANES<T> / 2], EVERY);
        }
        UNROLL for (int row = 0; row < LANES<T>; ++row) square[row] = next[row];
    }
}

#if defined(__AVX512F__)
inline Vector<float> root(Vector<float> x) { return _mm512_sqrt_ps(x); }
inline Vector<double> root(Vector<double> x) { return _mm512_sqrt_pd(x); }
template <class Lanes>
INLINE inline bool any_lane(Lanes mask) {
    return _mm512_movepi32_mask(__m512i(mask));
}
template <>
INLINE inline Vector<double> load<double, float>(const float* source, Index available) {
    if (available >= 8) return _mm512_cvtps_pd(_mm256_loadu_ps(source));
    return _mm512_cvtps_pd(_mm256_maskz_loadu_ps((1 << std::max<Index>(available, 0)) - 1, source));
}
template <>
INLINE inline Vector<float> load<float, float>(const float* source, Index available) {
    if (available >= 16) return _mm512_loadu_ps(source);
    return _mm512_maskz_loadu_ps((1 << std::max<Index>(available, 0)) - 1, source);
}
template <>
INLINE inline void store<float, float>(float* target, Vector<float> values, Index available) {
    if (available >= 16) return void(*reinterpret_cast<VectorOf<float, 64>::unaligned*>(target) = values);
    _mm512_mask_storeu_ps(target, (1 << std::max<Index>(available, 0)) - 1, values);
}
#elif defined(__AVX2__)
// AVX2 interleaves only within each half of a vector, so the halves change places once, at the end.
template <>
INLINE inline void transpose<float>(Vector<float> (&square)[8]) {
    __m256 pairs[8], fours[8];
    UNROLL for (int row = 0; row < 8; row += 2) {
        pairs[row] = _mm256_unpacklo_ps(square[row], square[row + 1]);
        pairs[row + 1] = _mm256_unpackhi_ps(square[row], square[row + 1]);
    }
    UNROLL for (int at = 0; at < 8; at += 2) {
        const int first = at / 4 * 4 + at / 2 % 2;
        fours[at] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[at + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLL for (int row = 0; row < 4; ++row) {
        square[row] = _mm256_insertf128_ps(fours[row], _mm256_castps256_ps128(fours[row + 4]), 1);
        square[row + 4] = _mm256_blend_ps(fours[row + 4], _mm256_castps128_ps256(_mm256_extractf128_ps(fours[row], 1)), 0x0f);
    }
}
inline Vector<float> root(Vector<float> x) { return _mm256_sqrt_ps(x); }
inline Vector<double> root(Vector<double> x) { return _mm256_sqrt_pd(x); }
template <class Lanes>
INLINE inline bool any_lane(Lanes mask) {
    return _mm256_movemask_ps(__m256(mask));
}
template <>
INLINE inline Vector<double> load<double, float>(const float* source, Index available) {
    if (available >= 4) return _mm256_cvtps_pd(_mm_loadu_ps(source));
    const __m128i mask = _mm_cmpgt_epi32(_mm_set1_epi32(std::max<Index>(available, 0)), _mm_setr_epi32(0, 1, 2, 3));
    return _mm256_cvtps_pd(_mm_maskload_ps(source, mask));
}
template <>
INLINE inline Vector<float> load<float, float>(const float* source, Index available) {
    if (available >= 8) return _mm256_loadu_ps(source);
    return _mm256_maskload_ps(source, __m256i(lane_numbers<float>() < float(available)));
}
template <>
INLINE inline void store<float, float>(float* target, Vector<float> values, Index available) {
    if (available >= 8) return void(*reinterpret_cast<VectorOf<float, 32>::unaligned*>(target) = values);
    // AMD's masked stores are slow.
    __m128 part = _mm256_castps256_ps128(values);
    if (available <= 0) return;
    if (available & 4) _mm_storeu_ps(target, part), part = _mm256_extractf128_ps(values, 1), target += 4;
    if (available & 2) std::memcpy(target, &part, 8), part = _mm_movehl_ps(part, part), target += 2;
    if (available & 1) *target = part[0];
}
#else
inline Vector<float> root(Vector<float> x) { return vsqrtq_f32(x); }
inline Vector<double> root(Vector<double> x) { return vsqrtq_f64(x); }
template <class Lanes>
INLINE inline bool any_lane(Lanes mask) {
    return vmaxvq_u32(uint32x4_t(mask));
}
#endif

template <class T>
INLINE inline Vector<T> magnitude(Vector<T> values) {
    return Vector<T>(Mask<T>(values) & ~Mask<T>(-Vector<T>{}));
}

// One bit for each lane of a comparison.
template <class T>
INLINE inline unsigned lane_bits(Mask<T> mask) {
#if defined(__AVX512F__)
    return sizeof(T) == 4 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
    return sizeof(T) == 4 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
    unsigned bits = 0;
    UNROLL for (int lane = 0; lane < LANES<T>; ++lane) bits |= mask[lane] & 1 << lane;
    return bits;
#endif
}

// Writes the lanes whose bits are set, one after another, and returns their number. `target` has room for all.
template <class T>
INLINE inline Index store_lanes(T* target, Vector<T> values, unsigned bits) {
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) return store<T>(target, _mm512_maskz_compress_ps(bits, values)), __builtin_popcount(bits);
#endif
    Index count = 0;
    for (; bits; bits &= bits - 1) target[count++] = values[__builtin_ctz(bits)];
    return count;
}

// Subnormal numbers are slow on many processors, and too small to matter. This thread treats them as 0.
#ifdef __aarch64__
struct FlushSubnormals {
    std::uint64_t before;
    FlushSubnormals() {
        asm volatile("mrs %0, fpcr" : "=r"(before));
        asm volatile("msr fpcr, %0" : : "r"(before | 1 << 24) : "memory");
    }
    ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(before) : "memory"); }
};
inline void spin_once() { asm volatile("yield"); }
#else
struct FlushSubnormals {
    const unsigned before = _mm_getcsr();
    FlushSubnormals() { _mm_setcsr(before | 0x8040); }
    ~FlushSubnormals() { _mm_setcsr(before); }
};
inline void spin_once() { _mm_pause(); }
#endif
