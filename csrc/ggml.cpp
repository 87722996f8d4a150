// The memory in place of llama.cpp's attention, with no change to llama.cpp.
//
// Its scheduler shows a callback each node of a graph before the graph runs. Ours turns each flash attention into a
// custom op that takes the layer's step on ggml's threads, and sets all positions to 0, so that keys and queries come
// unrotated. llama.cpp's own cache is emptied before each batch, and so holds that batch's keys and values from its
// first slot on. A graph that is used again still has these changes.
#include <deque>
#include <new>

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
    };

    tkv_ggml_ops ops;
    std::deque<Layer> layers{};
    std::deque<tkv::Team> products{};
    size_t layers_found = 0;
    int64_t tokens = 0, threads = 0;
    bool (*paused)(void* node) = nullptr;
};

namespace {

constexpr int YARN = 7, MAGNITUDE = 8;  // among RoPE's parameters

void attend(Node* /*node*/, int /*thread*/, int /*threads*/, void* argument) {
    if (auto* layer = static_cast<tkv_hook::Layer*>(argument)) {
        layer->team.work(tkv::count_jobs(layer->step), [&](int64_t job) { tkv::run_job(layer->step, job); });
    }
}

void multiply(Node* node, int /*thread*/, int /*threads*/, void* team) {
    static_cast<tkv::Team*>(team)->work(1, [&](int64_t /*job*/) { tkv::multiply_weights(*node); });
}

bool runs(const Node& node, const tkv_ggml_ops& ops, decltype(CustomOp::function) function) {
    return node.op == ops.custom && tkv::load<CustomOp>(node.op_params).function == function;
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

void stop_rotating(Node& rope, const tkv_ggml_ops& ops) {
    const Node& positions = *rope.src[1];
    std::memset(positions.data, 0, positions.ne[0] * sizeof(int32_t));
    const bool scales =
        tkv::load<float>(rope.op_params + YARN) != 0 || tkv::load<float>(rope.op_params + MAGNITUDE) != 1;
    if (rope.data == rope.src[0]->data && !scales) rope.op = ops.none;
}

tkv_tensor tensor_of(const Node& node, tkv_format format, int token_axis, int head_axis) {
    return {static_cast<uint8_t*>(node.data), format, static_cast<int64_t>(node.nb[token_axis]),
            static_cast<int64_t>(node.nb[head_axis])};
}

void take_attention(Node& node, tkv_hook& hook) {
    tkv_hook::Layer* layer = nullptr;
    // The kernels trust their sizes. A layer that is left out leaves the step undone.
    if (hook.layers_found < hook.layers.size() && node.ne[2] * node.ne[3] == hook.tokens) {
        layer = &hook.layers[hook.layers_found++];
        layer->step.queries = tensor_of(*node.src[0], TKV_FLOAT32, 1, 2);
        layer->step.keys = tensor_of(*node.src[1], TKV_FLOAT16, 1, 2);
        layer->step.values = tensor_of(*node.src[2], TKV_FLOAT16, 1, 2);
        layer->step.out = tensor_of(node, TKV_FLOAT32, 2, 1);
        layer->step.sink_logits = node.src[4] ? static_cast<const float*>(node.src[4]->data) : nullptr;
    }
    node.op = hook.ops.custom;
    tkv::store(node.op_params, CustomOp{attend, -1, layer});
}

}  // namespace

tkv_hook* tkv_hook_new(const tkv_ggml_ops* ops) {
    try {
        return new tkv_hook{*ops};
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

void tkv_hook_free(tkv_hook* hook) { delete hook; }

// With `ask`, the result says whether to be called again once the node has run. Then it says whether to go on.
bool tkv_hook_node(void* address, bool ask, void* argument) {
    Node& node = *static_cast<Node*>(address);
    tkv_hook& hook = *static_cast<tkv_hook*>(argument);
    if (!ask) return hook.paused(address);
    if (node.op == hook.ops.rope) stop_rotating(node, hook.ops);
    if (node.op == hook.ops.product ? tkv::suits_short_product(node) : runs(node, hook.ops, multiply)) {
        take_product(node, hook);
    }
    if (node.op != hook.ops.flash_attention && !runs(node, hook.ops, attend)) return false;
    take_attention(node, hook);
    return hook.paused != nullptr;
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
        return layer.team.has_finished(tkv::count_jobs(layer.step));
    };
    const auto has_multiplied = [](const tkv::Team& team) { return team.has_finished(1); };
    return std::ranges::all_of(hook->layers, is_done) && std::ranges::all_of(hook->products, has_multiplied);
}

void tkv_hook_pause(tkv_hook* hook, bool (*attend)(void* node), int64_t threads) {
    hook->threads = threads;
    hook->products.clear();
    hook->layers.clear();
    hook->layers_found = 0;
    hook->paused = attend;
}
