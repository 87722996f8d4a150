// The memory's CPU kernels. This header is their whole interface, and src/tieredkv/native binds it for Python.
//
// A row's state is one buffer, its arena, which the caller owns. Tests hold every function to the PyTorch reference.
// Sizes and offsets are trusted, but no number in an arena or an input can become a bad index.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define TKV_API __declspec(dllexport)
#else
#define TKV_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum tkv_format { TKV_FLOAT32, TKV_BFLOAT16, TKV_FLOAT16, TKV_FLOAT64, TKV_INT8, TKV_INT4 };  // FLOAT64 is not served
enum tkv_kind { TKV_WINDOW, TKV_FOLD, TKV_CLUSTER };  // what becomes of a token that leaves the ring

// One KV head of one layer. Python fills these in as HEAD records, so every field has 8 bytes.
typedef struct {
    // Where each field lies in the arena, in bytes, or -1 if the head lacks it.
    int64_t keys, values, ring_attention, bank_keys, bank_values, bias, age, attention, count, score;
    int64_t probes, registers, events, ranges;
    // Its layout.
    int64_t layer, index, width, probe_count, pins, ring, block, bank, reindex, pins_held_from, pins_held_at;
    int64_t dtype, key_codec, value_codec, exact_bytes, key_bytes, value_bytes;
    // Its layer's geometry.
    int64_t group, window, max_age, pairs, interleaved;
    int64_t kind;
    int64_t journal;  // the address of a record of each change to a TKV_CLUSTER bank, or 0
    // The rule of TKV_FOLD.
    int64_t merges, age_cap, first_cap, cap_period, leaks, protected_age;
    double fade;
    int64_t pools;
    // The rule of TKV_CLUSTER.
    double leak_rate, log_floor, beta, gate;
    int64_t nerode;
    double tau, tv;
    int64_t sums_mass;
} tkv_head;

// A layer's heads, with what is worked out for them once. Any number of rows and threads can share it.
typedef struct tkv_layer tkv_layer;

// `frequencies` has one for each rotary pair. Returns null if memory runs out.
TKV_API tkv_layer* tkv_layer_new(const tkv_head* heads, int64_t count, const double* frequencies);
TKV_API void tkv_layer_free(tkv_layer* layer);

// Has the kernels score the tokens of the head with this index: their novelty times `novelty_weight`, plus a scorer's
// prediction unless `weights` is null. Sizes: weights [2 * width, 1 + hidden], biases [1 + hidden], gains [hidden].
TKV_API bool tkv_layer_score(tkv_layer* layer, int64_t index, float novelty_weight, int64_t hidden,
                             const float* weights, const float* biases, const float* gains);

// Keeps the inputs of one row's steps and the bytes that they overwrite, so that their tokens can be taken back.
typedef struct tkv_tape tkv_tape;

// `heads` is the most of any layer. Returns null if memory runs out.
TKV_API tkv_tape* tkv_tape_new(int64_t layers, int64_t heads);
TKV_API void tkv_tape_free(tkv_tape* tape);

// One row's tokens in one layer.
typedef struct {
    const tkv_layer* layer;
    uint8_t* arena;
    int64_t position;     // of its first token
    int64_t first;        // its first token among those of all rows
    int64_t tokens;       // how many it has
    const float* scores;  // [heads, tokens that the span demotes], or null if the kernels score or no head needs it
    int64_t scores_step;  // numbers from one head to the next
    tkv_tape* tape;       // or null. A span with a tape brings no scores
} tkv_span;

// Vectors [tokens, heads, width], each of which is contiguous.
typedef struct {
    uint8_t* data;
    int64_t format, token_bytes, head_bytes;
} tkv_tensor;

// One layer's step over some rows. Queries and keys come unrotated.
typedef struct {
    const tkv_span* spans;
    int64_t rows;
    tkv_tensor queries, keys, values, out;
    const float* sink_logits;  // one for each query head, or null
    double scale, softcap;
    int64_t neighbours;  // so many leading rotary pairs lie side by side, and are taken as two halves
} tkv_step;

// A pool that runs `work(argument)` on each of its threads. OpenMP's GOMP_parallel is one.
typedef void (*tkv_pool)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

// Attends, stores the tokens, and folds at the end of each block. Without a `pool` it starts threads of its own.
// The number of threads changes no result. Returns false if memory runs out, which leaves the rows unusable.
TKV_API bool tkv_attend(const tkv_step* step, int64_t threads, tkv_pool pool);

// Makes the row what it would be if its steps had ended at `position`, and empties the tape. Every step since that
// position must be on the tape, and their layers and arenas must still be there. Returns false as `tkv_attend` does.
TKV_API bool tkv_take_back(tkv_tape* tape, int64_t position, int64_t threads, tkv_pool pool);

// Moves a layer of a row with `position` tokens from its opening to the layout that it keeps. `to_arena` is empty.
TKV_API bool tkv_repack(const tkv_layer* from, uint8_t* from_arena, const tkv_layer* to, uint8_t* to_arena,
                        int64_t position, int64_t threads, tkv_pool pool);

// The instruction sets that this processor and its system offer.
enum tkv_feature { TKV_AVX2 = 1, TKV_AVX512 = 2, TKV_BFLOAT16_PRODUCTS = 4, TKV_FLOAT16_PRODUCTS = 8 };
TKV_API int64_t tkv_features(void);

// The memory in place of llama.cpp's attention. Give a context `tkv_hook_node` as its evaluation callback, with the
// hook as its argument, and call `tkv_hook_begin` or `tkv_hook_pause` before each batch.
typedef struct tkv_hook tkv_hook;

// ggml's numbers for its ops. If `product` is -1, products with weights are left to ggml.
typedef struct {
    int32_t none, rope, flash_attention, custom, product;
} tkv_ggml_ops;

// What the hook calls to learn where a node is, and to reach one on a device.
typedef struct {
    bool (*is_host)(void* buffer);                                           // ggml_backend_buffer_is_host
    void (*get)(const void* node, void* data, size_t offset, size_t bytes);  // ggml_backend_tensor_get
    void (*set)(void* node, const void* data, size_t offset, size_t bytes);  // ggml_backend_tensor_set
    const char* (*name)(void* buffer);                                       // ggml_backend_buffer_name
    tkv_pool pool;                                                           // ggml's threads, or null
} tkv_ggml_functions;

TKV_API tkv_hook* tkv_hook_new(const tkv_ggml_ops* ops, const tkv_ggml_functions* functions);
TKV_API void tkv_hook_free(tkv_hook* hook);
TKV_API bool tkv_hook_node(void* node, bool ask, void* hook);

// The next batch takes these steps, one for each layer, on ggml's threads. The hook fills in their tensors.
TKV_API bool tkv_hook_begin(tkv_hook* hook, const tkv_step* steps, int64_t layers, int64_t tokens, int64_t threads);
// Whether every one of those steps has run to its end.
TKV_API bool tkv_hook_done(const tkv_hook* hook);

// The next batch pauses at each attention for `attend` to fill the node. If that returns false, the batch ends there.
TKV_API void tkv_hook_pause(tkv_hook* hook, bool (*attend)(void* node), int64_t threads);

#ifdef __cplusplus
}
#endif
