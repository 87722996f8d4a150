// The product of a few tokens with Q4_K and Q6_K weights, of which a Q4_K_M file is made. llama.cpp unpacks those again
// for each token, or for each four. Here they are unpacked once, so a draft costs far less.
//
// Inputs are rounded to 8 bits as llama.cpp rounds them. Q4_K is taken as llama.cpp repacks it for AVX2, so this is
// written in AVX2's own instructions, and other processors leave these products to llama.cpp.
#pragma once

#include "node.h"

namespace tkv {

constexpr int64_t MANY_TOKENS = 32;  // a product with fewer is a draft, or a batch of decoding rows

// `is_repacked` says that the weights are in llama.cpp's buffer CPU_REPACK.
bool is_served_k_quant(const Node& weights, bool is_repacked);

// For fewer than MANY_TOKENS. Call it from a Team's `work`.
void multiply_k_quants(const Node& product);

}  // namespace tkv
