// The threads that run one kernel, and the working memory of each.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tieredkv.h"

namespace tkv {

// Memory that lasts as long as this object. Each thread keeps its memory for the next kernel, so a step allocates
// nothing once its sizes have been seen. Only the newest Scratch of a thread may be taken from.
class Scratch {
public:
    Scratch();
    ~Scratch();
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

    template <class Value = float>
    Value* take(int64_t count) {
        return static_cast<Value*>(bytes(count * sizeof(Value)));
    }

    template <class Value = float>
    Value* filled(int64_t count, Value value = {}) {
        auto* values = take<Value>(count);
        std::fill_n(values, count, value);
        return values;
    }

private:
    struct Stack;
    void* bytes(size_t count);

    Stack& stack;
    size_t block, used;  // where the stack stood before
};

// A function of an index. It does not own what it calls.
class Task {
public:
    Task() = default;

    template <class Function>
    Task(const Function& function)  // NOLINT(google-explicit-constructor): a lambda is a task
        : target(&function), call([](const void* each, int64_t at) { (*static_cast<const Function*>(each))(at); }) {}

    void operator()(int64_t index) const { call(target, index); }

private:
    const void* target = nullptr;
    void (*call)(const void*, int64_t) = nullptr;
};

// Each job, such as one head's step, is owned by one thread. Threads with no job left take the parts that owners share.
// A thread only ever waits for work that a running thread has taken, so threads need not start together.
class Team {
public:
    explicit Team(int64_t threads) : boards(threads) {}

    // Runs all the jobs on the threads of `pool`, or on new ones. False if memory ran out.
    static bool run(int64_t jobs, Task job, int64_t threads, tkv_pool pool) noexcept;

    // Each thread calls this, with the same jobs. It returns when they have all ended.
    void work(int64_t jobs, Task job);

    bool has_finished(int64_t jobs) const { return finished == jobs && !failed; }

    // From within a job: how many threads its team can have.
    static int64_t size() { return own_size; }

    // From within a job: runs each of its `parts`, on any threads, and returns when they have all ended.
    static void share(int64_t parts, Task part);

private:
    // Where an owner offers its parts. Each has a cache line to itself.
    struct alignas(64) Board {
        std::atomic<int64_t> left, done;
        std::atomic<bool> failed;
        int64_t parts = 0;
        Task part;

        bool run_one();
    };

    static thread_local Board* own_board;
    static thread_local int64_t own_size;
    std::vector<Board> boards;
    std::atomic<int64_t> arrived, taken, finished;
    std::atomic<bool> failed;
};

}  // namespace tkv
