// Runs a build of the core for tests/core/driver.py, where Python cannot: under a sanitiser, or an emulator.
//
// Usage: driver LIBRARY. It answers requests on its standard input until that ends. Each array has an allocation of its
// own, whose ends the sanitiser guards.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "../../csrc/node.h"
#include "../../csrc/tieredkv.h"

namespace {

struct Request {
    char name[32];
    int64_t arguments[8];
};

// An argument lies in the low bytes of its number.
template <class Value>
Value as(int64_t number) {
    Value value;
    std::memcpy(&value, &number, sizeof value);
    return value;
}

template <class Result, class... Arguments>
int64_t call(Result (*function)(Arguments...), const int64_t* given) {
    return [&]<size_t... AT>(std::index_sequence<AT...>)->int64_t {
        if constexpr (std::is_void_v<Result>) {
            function(as<Arguments>(given[AT])...);
            return 0;
        } else {
            return int64_t(function(as<Arguments>(given[AT])...));
        }
    }
    (std::index_sequence_for<Arguments...>{});
}

void* put(size_t bytes) {
    void* array = std::malloc(bytes);
    if (std::fread(array, 1, bytes, stdin) != bytes) std::abort();
    return array;
}

void get(const void* array, size_t bytes) { std::fwrite(array, 1, bytes, stdout); }

// As ggml does.
void run_custom_op(tkv::Node* node, int threads) {
    tkv::CustomOp op;
    std::memcpy(&op, node->op_params, sizeof op);
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) team.emplace_back(op.function, node, thread, threads, op.argument);
    for (std::thread& each : team) each.join();
}

// For nodes that are all on the CPU.
int64_t new_hook(void* library, int64_t ops) {
    const tkv_ggml_functions functions{[](void* /*buffer*/) { return true; }, nullptr, nullptr, nullptr, nullptr};
    const auto make = reinterpret_cast<decltype(&tkv_hook_new)>(dlsym(library, "tkv_hook_new"));
    return int64_t(make(as<const tkv_ggml_ops*>(ops), &functions));
}

int64_t answer(void* library, const Request& request) {
    const std::string_view name = request.name;
    if (name == "put") return call(put, request.arguments);
    if (name == "get") return call(get, request.arguments);
    if (name == "free") return call(std::free, request.arguments);
    if (name == "run_custom_op") return call(run_custom_op, request.arguments);
    if (name == "new_hook") return new_hook(library, request.arguments[0]);
#define OFFER(function)    \
    if (name == #function) \
    return call(reinterpret_cast<decltype(&function)>(dlsym(library, #function)), request.arguments)
    OFFER(tkv_layer_new);
    OFFER(tkv_layer_free);
    OFFER(tkv_layer_score);
    OFFER(tkv_attend);
    OFFER(tkv_repack);
    OFFER(tkv_hook_free);
    OFFER(tkv_hook_node);
    OFFER(tkv_hook_done);
    OFFER(tkv_hook_pause);
    std::fprintf(stderr, "there is no function %s\n", request.name);
    std::abort();
}

}  // namespace

int main(int /*count*/, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    if (library == nullptr) {
        std::fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;) {
        const int64_t result = answer(library, request);
        std::fwrite(&result, sizeof result, 1, stdout);
        std::fflush(stdout);
    }
}
