// The product of tokens with Q8_0 weights. On x86 llama.cpp has tuned products for most other types, but takes
// this one 32 numbers at a time, each with a scale. Whole rows of 16-bit integers are quicker. They also round the
// inputs less, unless one input is far larger than all the rest.
#pragma once

#include "node.h"

namespace tkv {

// Whether `multiply_weights` can stand in for this matrix product, and is the quicker. k_quants.h has the
// other types that it serves, and explains `is_repacked`.
bool suits_short_product(const Node& product, bool is_repacked);

// Call it from a Team's `work`.
void multiply_weights(const Node& product);

}  // namespace tkv
