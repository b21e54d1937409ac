// Small problems side by side, one in each lane of a vector: how their numbers get there and back.
#pragma once

#include "arguments.h"

// A float64 number for each lane of a vector of T.
template <class T>
struct Wide {
    static constexpr Index PARTS = LANES<T> / LANES<double>;
    Vector<double> parts[PARTS] = {};

    INLINE static Vector<double> part_of(const Vector<T>& values, Index part) {
        return load<double>((const T*)&values + part * LANES<double>);
    }
    INLINE void add(Vector<T> values) { UNROLL for (Index part = 0; part < PARTS; ++part) parts[part] += part_of(values, part); }
    INLINE double sum() const { return sum_lanes<double>(PARTS == 1 ? parts[0] : parts[0] + parts[PARTS - 1]); }
    double operator[](Index lane) const { return parts[lane / LANES<double>][lane % LANES<double>]; }
    void set(Index lane, double value) { parts[lane / LANES<double>][lane % LANES<double>] = value; }
    INLINE Vector<T> rounded() const {
        if constexpr (PARTS == 1)
            return parts[0];
        else
            return joined(parts[0], parts[1], std::make_index_sequence<LANES<double>>());
    }

private:
    // In registers, as reading a whole vector from two stored halves would stall.
    template <std::size_t... LANE>
    INLINE static Vector<T> joined(Vector<double> first, Vector<double> second, std::index_sequence<LANE...>) {
        using Half = Vector<T, VECTOR_BYTES / 2>;
        const Half low = __builtin_convertvector(first, Half), high = __builtin_convertvector(second, Half);
        return Vector<T>{low[LANE]..., high[LANE]...};
    }
};

// Which problem each lane has. Lanes beyond `used` repeat the last one.
template <class T>
struct Group {
    static constexpr Index L = LANES<T>;
    Index problems[L], used;  // in rising order
    bool consecutive;

    template <class Problem>
    Group(Index used, Problem problem) : used(used) {
        for (Index lane = 0; lane < L; ++lane) problems[lane] = problem(std::min(lane, used - 1));
        consecutive = used == L && problems[L - 1] == problems[0] + L - 1;
    }

    Wide<T> first_rates(const Sets& sets) const {
        Wide<T> rates;
        for (Index lane = 0; lane < L; ++lane) rates.set(lane, *sets.rates.of(problems[lane]));
        return rates;
    }

    // Reads a set into a vector for each of its (rows, features).
    template <class Stored>
    void gather(const Sets& sets, int side, Vector<T>* out) const {
        each_run<const Stored>(sets, side, sets.data[side], [&](auto starts, Index shift, Index first, Index length) INLINE {
            if (length == 1 && consecutive) return void(out[first] = load<T>(starts[0] + shift));
            for (Index k = 0; k < length; k += L) {
                Vector<T> square[L];
                UNROLL for (Index lane = 0; lane < L; ++lane) square[lane] = load<T>(starts[lane] + shift + k, length - k);
                transpose<T>(square);
                UNROLL for (Index at = 0; at < L; ++at) if (k + at < length) out[first + k + at] = square[at];
            }
        });
    }

    // The reverse, into a tensor of that set's layout. `values` has L more vectors, which may hold anything.
    template <class Stored>
    void scatter(const Sets& sets, int side, const Vector<T>* values, char* target) const {
        each_run<Stored>(sets, side, target, [&](auto starts, Index shift, Index first, Index length) INLINE {
            if (length == 1 && consecutive) return store<T>(starts[0] + shift, values[first]);
            for (Index k = 0; k < length; k += L) {
                Vector<T> square[L];
                UNROLL for (Index at = 0; at < L; ++at) square[at] = values[first + k + at];
                transpose<T>(square);
                UNROLL for (Index lane = 0; lane < L; ++lane) store<T>(starts[lane] + shift + k, square[lane], length - k);
            }
        });
    }

private:
    // Calls visit(starts, shift, first, length) for each stretch of a problem that is contiguous in memory.
    template <class Stored, class Bytes, class Visit>
    INLINE void each_run(const Sets& sets, int side, Bytes* data, Visit visit) const {
        Stored* starts[L];
        for (Index lane = 0; lane < L; ++lane) starts[lane] = (Stored*)(data + sets.offset(side, problems[lane]));
        const Index features = sets.features, rows = sets.rows[side], stride = sets.batch * features;
        if (!side || !sets.draws_first) return visit(starts, 0, 0, rows * features);
        for (Index row = 0; row < rows; ++row) {
            // The processor follows only a few streams by itself, and each row is one.
            for (Index k = 0; k < L * features; k += 16) __builtin_prefetch(starts[0] + row * stride + 2 * L * features + k);
            visit(starts, row * stride, row * features, features);
        }
    }
};
