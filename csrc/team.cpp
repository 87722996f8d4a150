#include "team.h"

#include <exception>
#include <memory>
#include <new>
#include <thread>

#include "simd.h"

namespace tkv {
namespace {

constexpr size_t LINE = 64;  // bytes in a cache line
#ifdef __SANITIZE_ADDRESS__
constexpr size_t LEAST_BLOCK = 0;  // each array then has an allocation of its own, whose ends the sanitiser guards
#else
constexpr size_t LEAST_BLOCK = size_t{1} << 20;
#endif

// Before a thread gives way, to one that it may be waiting for. On a busy machine that costs it a whole time slice.
constexpr int64_t SPINS = 20'000;

void pause(int64_t& spins) {
    if (++spins > SPINS) std::this_thread::yield();
    relax();
}

// False if memory ran out.
bool succeeds(Task task, int64_t index) {
    try {
        task(index);
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }
}

}  // namespace

struct Scratch::Stack {
    struct Free {
        void operator()(std::byte* data) const { ::operator delete (data, std::align_val_t{LINE}); }
    };
    struct Block {
        std::unique_ptr<std::byte, Free> data;
        size_t size = 0;
    };

    static Stack& of_this_thread() {
        static thread_local Stack stack;
        return stack;
    }

    std::vector<Block> blocks{1};
    size_t block = 0, used = 0;
};

Scratch::Scratch() : stack(Stack::of_this_thread()), block(stack.block), used(stack.used) {}

Scratch::~Scratch() {
    stack.block = block;
    stack.used = used;
}

void* Scratch::bytes(size_t count) {
    if (stack.used + count >= stack.blocks[stack.block].size) {
        if (stack.block + 1 == stack.blocks.size()) stack.blocks.emplace_back();
        Stack::Block& next = stack.blocks[stack.block + 1];
        if (next.size < count || !next.data || LEAST_BLOCK == 0) {
            const size_t size = LEAST_BLOCK == 0 ? count : std::bit_ceil(std::max(count, LEAST_BLOCK));
            next.data.reset(static_cast<std::byte*>(::operator new (size, std::align_val_t{LINE})));
            next.size = size;
        }
        stack.block += 1;
        stack.used = 0;
    }
    std::byte* start = stack.blocks[stack.block].data.get() + stack.used;
    stack.used += (count + LINE - 1) / LINE * LINE;
    return start;
}

thread_local Team::Board* Team::own_board = nullptr;
thread_local int64_t Team::own_size = 0;

bool Team::run(int64_t jobs, Task job, int64_t threads, tkv_pool pool) noexcept {
    try {
        Team team(threads);
        auto work = [&] { team.work(jobs, job); };
        if (pool != nullptr && threads > 1) {
            pool([](void* each) { (*static_cast<decltype(work)*>(each))(); }, &work, threads, 0);
            return team.has_finished(jobs);
        }
        std::vector<std::thread> others;
        others.reserve(threads);
        try {
            while (std::ssize(others) + 1 < threads) others.emplace_back(work);
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads give the same result
        }
        work();
        for (std::thread& other : others) other.join();
        return team.has_finished(jobs);
    } catch (const std::bad_alloc&) {
        return false;
    }
}

void Team::work(int64_t jobs, Task job) {
    const int64_t seat = arrived++;
    if (seat >= std::ssize(boards)) return;
    [[maybe_unused]] const FlushToZero flush;
    own_board = &boards[seat];
    own_size = std::ssize(boards);
    for (int64_t index = taken++; index < jobs; index = taken++) {
        if (!succeeds(job, index)) failed = true;
        ++finished;
    }
    for (int64_t spins = 0; finished < jobs; pause(spins)) {
        for (Board& board : boards) {
            while (board.run_one()) spins = 0;
        }
    }
}

void Team::share(int64_t parts, Task part) {
    if (parts == 1) return part(0);
    Board& board = *own_board;
    board.parts = parts;
    board.part = part;
    board.done = 0;
    board.left = parts;
    while (board.run_one()) {
    }
    for (int64_t spins = 0; board.done < parts;) pause(spins);
    if (board.failed) throw std::bad_alloc();
}

bool Team::Board::run_one() {
    const int64_t remaining = left > 0 ? left-- : 0;
    if (remaining <= 0) return false;
    if (!succeeds(part, parts - remaining)) failed = true;
    ++done;
    return true;
}

}  // namespace tkv
