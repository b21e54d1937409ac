// Threads, Ctrl-C and scratch memory. Nothing here needs OpenMP from the compiler, or Python's headers.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <new>
#include <thread>
#include <vector>

#include "vectors.h"

// Functions of the running process, which library.py looks up. Any may be null.
struct Host {
    void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel, of torch's own thread pool
    void* (*release_gil)();
    void (*acquire_gil)(void*);
    int (*check_signals)();
};
inline Host host = {};

struct Stopped {};

// Lets other Python threads run during a call, and gives Python a chance to raise KeyboardInterrupt.
class Signals {
public:
    std::atomic<bool> interrupted{false}, out_of_memory{false};

    Signals() : python_thread(host.release_gil ? host.release_gil() : nullptr) {}
    ~Signals() {
        if (python_thread) host.acquire_gil(python_thread);
    }
    bool on_calling_thread() const { return std::this_thread::get_id() == caller; }

    bool should_stop() {
        if (on_calling_thread() && python_thread && !interrupted && Clock::now() > last_check + INTERVAL) {
            host.acquire_gil(python_thread);
            interrupted = host.check_signals() != 0;
            python_thread = host.release_gil();
            last_check = Clock::now();
        }
        return interrupted || out_of_memory;
    }

private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::milliseconds INTERVAL{100};
    void* python_thread;  // which the calling thread alone may touch
    const std::thread::id caller = std::this_thread::get_id();
    Clock::time_point last_check = Clock::now();
};

// The calling thread runs plain sequential code, and the others wait to help with its `for_each` loops.
// No result depends on which thread ran a task, or on how many threads there are.
class Team {
public:
    Signals& signals;
    const Index threads;

    Team(Signals& signals, Index threads) : signals(signals), threads(threads) {}

    template <class Work>
    void lead(Work work) {
        auto enter = [&] {
            FlushSubnormals flush;
            if (!signals.on_calling_thread()) return wait_while([&] { return !dismissed; });
            guarded(work);
            dismissed = true;
        };
        if (threads == 1) return enter();
        // Threads of our own would compete with torch's, which spin for a while after each op.
        if (host.parallel) return host.parallel([](void* call) { (*(decltype(enter)*)call)(); }, &enter, threads, 0);
        std::vector<std::thread> helpers;
        for (Index index = 1; index < threads; ++index) helpers.emplace_back(enter);
        enter();
        for (auto& helper : helpers) helper.join();
    }

    template <class Task>
    void for_each(Index count, Task task) {
        if (threads == 1 || count == 1) {
            for (Index index = 0; index < count; ++index) task(index);
        } else {
            job = {[](void* context, Index index) { (*(Task*)context)(index); }, &task, published};
            published += count;
            wait_while([&] { return finished != published; });
        }
        if (signals.should_stop()) throw Stopped();
    }

    // Calls task(start, stop) for consecutive ranges of at most `step`.
    template <class Task>
    void for_ranges(Index count, Index step, Task task) {
        // A look at the clock would cost a small problem as much as its work.
        if (0 < count && count <= step) return task(0, count);
        for_each(ceil_div(count, step), [&](Index index) { task(index * step, std::min(count, (index + 1) * step)); });
    }

private:
    struct Job {
        void (*run)(void*, Index);
        void* context;
        Index first;
    } job = {};
    // Tasks are numbered through all loops, so a late thread can never claim a task of a finished one.
    alignas(64) std::atomic<Index> published{0};
    std::atomic<Index> claimed{0};
    std::atomic<bool> dismissed{false};
    alignas(64) std::atomic<Index> finished{0};

    template <class Work>
    void guarded(Work work) {
        try {
            work();
        } catch (const std::bad_alloc&) {
            signals.out_of_memory = true;
        } catch (const Stopped&) {
        }
    }

    template <class Condition>
    void wait_while(Condition waiting) {
        for (Index idle = 0; waiting();) {
            Index next = claimed;
            if (next < published && claimed.compare_exchange_weak(next, next + 1)) {
                if (!signals.should_stop()) guarded([&] { job.run(job.context, next - job.first); });
                ++finished, idle = 0;
            } else if (++idle < 2000) {
                spin_once();
            } else {
                std::this_thread::yield();
            }
        }
    }
};

// Fresh memory costs a fault for each page that is touched, so large blocks are better off in large pages.
inline void prefer_large_pages([[maybe_unused]] const void* block, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
    constexpr Index PAGE = 2 << 20;
    const Index first = round_up(Index(block), PAGE), length = (Index(block) + bytes - first) / PAGE * PAGE;
    if (block && length > 0) madvise((void*)first, length, MADV_HUGEPAGE);
#endif
}

// Memory that lasts as long as this object. Objects of one thread must end in the reverse order of their start.
// Each thread keeps one block between calls, as touching fresh pages costs more than a small loss does.
class Scratch {
public:
    Scratch() = default;
    Scratch(const Scratch&) = delete;
    ~Scratch() {
        kept.used = start;
        for (auto [block, bytes] : extra) munmap(block, bytes);
    }

    template <class T>
    T* take(Index count) {
        const Index bytes = round_up(count * sizeof(T), 64) + 64;
        if (kept.used + bytes > KEPT_BYTES) return (T*)extra.emplace_back(map(bytes), bytes).first;
        if (!kept.block) kept.block = map(KEPT_BYTES);
        kept.used += bytes;
        return (T*)(kept.block + kept.used - bytes);
    }

    template <class T>
    T* zeros(Index count) {
        return (T*)std::memset(take<T>(count), 0, count * sizeof(T));
    }

private:
    static constexpr Index KEPT_BYTES = 32 << 20;
    struct Kept {
        char* block = nullptr;
        Index used = 0;
        ~Kept() {
            if (block) munmap(block, KEPT_BYTES);
        }
    };
    static Kept& of_this_thread() {
        thread_local Kept kept;
        return kept;
    }
    Kept& kept = of_this_thread();
    const Index start = kept.used;
    std::vector<std::pair<char*, Index>> extra;

    static char* map(Index bytes) {
        void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED) throw std::bad_alloc();
        prefer_large_pages(block, bytes);
        return (char*)block;
    }
};
