// A node of ggml's graph. It is declared here so that the core builds without llama.cpp.
// tests/gguf/declarations.cpp holds it to ggml.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tkv {

struct Node {
    int32_t type;
    void* buffer;
    int64_t ne[4];  // sizes, fastest first
    size_t nb[4];   // strides in bytes
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    Node* src[10];
    Node* view_src;
    size_t view_offs;
    void* data;
    char name[64];
    void* extra;  // null unless a back end has laid the data out in its own way
};

// The parameters of a custom op.
struct CustomOp {
    void (*function)(Node* node, int thread, int threads, void* argument);
    int threads;  // -1 is all
    void* argument;
};

}  // namespace tkv
