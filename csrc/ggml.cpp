// The memory in place of llama.cpp's attention, with no change to llama.cpp.
//
// Its scheduler shows a callback each node of a graph before the graph runs. Ours turns each flash attention into a
// custom op that takes the layer's step on ggml's threads, and sets all positions to 0, so that keys and queries come
// unrotated. llama.cpp's own cache is emptied before each batch, and so holds that batch's keys and values from its
// first slot on. A graph that is used again still has these changes.
//
// Only the CPU runs a custom op. An attention that the scheduler gave to a device becomes no op at all, and the graph
// pauses there. The batch's queries, keys and values are copied to the CPU, and the step's output is copied back.
#include <deque>
#include <new>
#include <utility>

#include "node.h"
#include "simd.h"
#include "step.h"
#include "team.h"
#include "weights.h"

using tkv::CustomOp;
using tkv::Node;

struct tkv_hook {
    struct Layer {
        Layer(const tkv_step& step, int64_t threads) : step(step), team(threads) {}
        tkv_step step;
        tkv::Team team;
        bool ran_in_pause = false;
    };

    tkv_ggml_ops ops;
    tkv_ggml_functions ggml;
    std::deque<Layer> layers{};
    std::deque<tkv::Team> products{};
    size_t layers_found = 0;
    int64_t tokens = 0, threads = 0;
    bool (*paused)(void* node) = nullptr;
    const Node* zeroed = nullptr;  // positions on a device that this batch has set already
    bool has_failed = false;
};

namespace {

constexpr int YARN = 7, MAGNITUDE = 8;  // among RoPE's parameters

constexpr int QUERIES = 0, KEYS = 1, VALUES = 2, SINKS = 4;  // among an attention's sources

bool is_on_cpu(const Node& node, const tkv_hook& hook) {
    return hook.ggml.is_host((node.view_src ? node.view_src : &node)->buffer);
}

bool is_repacked(const Node& weights, const tkv_hook& hook) {
    return weights.extra != nullptr && std::strcmp(hook.ggml.name(weights.buffer), "CPU_REPACK") == 0;
}

void attend(Node* /*node*/, int /*thread*/, int /*threads*/, void* argument) {
    if (auto* layer = static_cast<tkv_hook::Layer*>(argument)) {
        layer->team.work(tkv::count_jobs(layer->step), [&](int64_t job) { tkv::run_job(layer->step, job); });
    }
}

void multiply(Node* node, int /*thread*/, int /*threads*/, void* team) {
    static_cast<tkv::Team*>(team)->work(1, [&](int64_t /*job*/) { tkv::multiply_weights(*node); });
}

bool runs(const Node& node, const tkv_ggml_ops& ops, decltype(CustomOp::function) function) {
    return (node.op == ops.custom || node.op == ops.none) && tkv::load<CustomOp>(node.op_params).function == function;
}

void take_product(Node& node, tkv_hook& hook) {
    try {
        tkv::store(node.op_params, CustomOp{multiply, -1, &hook.products.emplace_back(hook.threads)});
        node.op = hook.ops.custom;
    } catch (const std::bad_alloc&) {
        std::fill(std::begin(node.op_params), std::end(node.op_params), 0);
        node.op = hook.ops.product;
    }
}

void zero_positions(Node& positions, tkv_hook& hook) {
    const size_t bytes = positions.ne[0] * sizeof(int32_t);
    if (is_on_cpu(positions, hook)) {
        std::memset(positions.data, 0, bytes);
    } else if (std::exchange(hook.zeroed, &positions) != &positions) {
        tkv::Scratch scratch;
        hook.ggml.set(&positions, scratch.filled<uint8_t>(bytes), 0, bytes);
    }
}

void stop_rotating(Node& rope, tkv_hook& hook) {
    zero_positions(*rope.src[1], hook);
    const bool scales =
        tkv::load<float>(rope.op_params + YARN) != 0 || tkv::load<float>(rope.op_params + MAGNITUDE) != 1;
    // A device may have planned to fuse it with its neighbours.
    if (rope.data == rope.src[0]->data && !scales && is_on_cpu(rope, hook)) rope.op = hook.ops.none;
}

tkv_tensor tensor_of(const Node& node, tkv_format format, int token_axis, int head_axis) {
    return {static_cast<uint8_t*>(node.data), format, static_cast<int64_t>(node.nb[token_axis]),
            static_cast<int64_t>(node.nb[head_axis])};
}

void bind(tkv_step& step, const Node& attention) {
    step.queries = tensor_of(*attention.src[QUERIES], TKV_FLOAT32, 1, 2);
    step.keys = tensor_of(*attention.src[KEYS], TKV_FLOAT16, 1, 2);
    step.values = tensor_of(*attention.src[VALUES], TKV_FLOAT16, 1, 2);
    step.out = tensor_of(attention, TKV_FLOAT32, 2, 1);
    step.sink_logits = attention.src[SINKS] ? static_cast<const float*>(attention.src[SINKS]->data) : nullptr;
}

// Returns whether the graph must pause at this node.
bool take_attention(Node& node, tkv_hook& hook) {
    tkv_hook::Layer* layer = nullptr;
    // The kernels trust their sizes. A layer that is left out leaves the step undone.
    if (hook.layers_found < hook.layers.size() && node.ne[2] * node.ne[3] == hook.tokens) {
        layer = &hook.layers[hook.layers_found++];
    }
    tkv::store(node.op_params, CustomOp{attend, -1, layer});
    if (!is_on_cpu(node, hook)) {
        node.op = hook.ops.none;
        return true;
    }
    node.op = hook.ops.custom;
    if (layer) bind(layer->step, node);
    return hook.paused != nullptr;
}

size_t bytes_of(const Node& node) {
    size_t bytes = node.nb[0];
    for (int axis = 0; axis < 4; ++axis) bytes += (node.ne[axis] - 1) * node.nb[axis];
    return bytes;
}

bool attend_from_device(Node& node, tkv_hook& hook) {
    tkv::Scratch scratch;
    Node copy = node, sources[SINKS + 1];
    for (const int index : {QUERIES, KEYS, VALUES, SINKS}) {
        if (!node.src[index]) continue;
        Node& source = sources[index] = *node.src[index];
        // llama.cpp's cache is longer than the batch.
        if (!hook.paused) source.ne[1] = std::min(source.ne[1], hook.tokens);
        source.data = scratch.take<uint8_t>(bytes_of(source));
        hook.ggml.get(node.src[index], source.data, 0, bytes_of(source));
        copy.src[index] = &source;
    }
    copy.data = scratch.take<uint8_t>(bytes_of(node));
    if (hook.paused) {
        if (!hook.paused(&copy)) return false;
    } else {
        auto* layer = static_cast<tkv_hook::Layer*>(tkv::load<CustomOp>(node.op_params).argument);
        if (!layer) return false;
        bind(layer->step, copy);
        if (!tkv_attend(&layer->step, hook.threads, hook.ggml.pool)) return false;
        layer->ran_in_pause = true;
    }
    hook.ggml.set(&node, copy.data, 0, bytes_of(node));
    return true;
}

// Returns whether the graph must pause at this node.
bool rewrite(Node& node, tkv_hook& hook) {
    if (node.op == hook.ops.rope) stop_rotating(node, hook);
    const bool is_short_product =
        node.op == hook.ops.product && tkv::suits_short_product(node, is_repacked(*node.src[0], hook));
    if ((is_short_product && is_on_cpu(node, hook)) || runs(node, hook.ops, multiply)) take_product(node, hook);
    return (node.op == hook.ops.flash_attention || runs(node, hook.ops, attend)) && take_attention(node, hook);
}

}  // namespace

tkv_hook* tkv_hook_new(const tkv_ggml_ops* ops, const tkv_ggml_functions* functions) {
    try {
        return new tkv_hook{*ops, *functions};
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

void tkv_hook_free(tkv_hook* hook) { delete hook; }

// With `ask`, the result says whether to be called again once the node has run. Then it says whether to go on.
// ggml then skips only the rest of that device's run of nodes, so the failure is remembered for the later ones.
bool tkv_hook_node(void* address, bool ask, void* argument) {
    Node& node = *static_cast<Node*>(address);
    tkv_hook& hook = *static_cast<tkv_hook*>(argument);
    try {
        if (ask) return rewrite(node, hook);
        if (hook.has_failed) return false;
        if (is_on_cpu(node, hook) ? hook.paused(address) : attend_from_device(node, hook)) return true;
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is a failure like the others
    }
    hook.has_failed = true;
    return false;
}

bool tkv_hook_begin(tkv_hook* hook, const tkv_step* steps, int64_t layers, int64_t tokens, int64_t threads) {
    tkv_hook_pause(hook, nullptr, threads);
    hook->tokens = tokens;
    try {
        for (int64_t layer = 0; layer < layers; ++layer) hook->layers.emplace_back(steps[layer], threads);
        return true;
    } catch (const std::bad_alloc&) {
        hook->layers.clear();
        return false;
    }
}

bool tkv_hook_done(const tkv_hook* hook) {
    const auto is_done = [](const tkv_hook::Layer& layer) {
        return layer.ran_in_pause || layer.team.has_finished(tkv::count_jobs(layer.step));
    };
    const auto has_multiplied = [](const tkv::Team& team) { return team.has_finished(1); };
    return !hook->has_failed && std::ranges::all_of(hook->layers, is_done) &&
           std::ranges::all_of(hook->products, has_multiplied);
}

void tkv_hook_pause(tkv_hook* hook, bool (*attend)(void* node), int64_t threads) {
    hook->threads = threads;
    hook->products.clear();
    hook->layers.clear();
    hook->layers_found = 0;
    hook->paused = attend;
    hook->zeroed = nullptr;
    hook->has_failed = false;
}
