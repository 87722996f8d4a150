// One softmax over a head's pinned tokens, ring, bank and the chunk itself.
#pragma once

#include "head.h"

namespace tkv {

// A few tokens of one block, as they attend.
struct Chunk {
    int64_t position, tokens;
    // Rows [tokens * group], scaled and rotated. The pinned tokens may be seen from another position.
    const float *queries, *pin_queries;
    std::array<Vectors, 2> fresh;  // by Part: its own keys and values, as they will be stored
    float softcap;
    const float* sink_logits;  // [group], or null
    // Keys that are stored unrotated are rotated back by this much more than their age, and so are the queries. It
    // falls as the ages rise, so a key keeps one rotation from block to block.
    int64_t lead;
};

// A prefill's copy of a head's tiles, decoded and rotated, so that this is done once and not for every block.
// A slot is read again when it has been written to or its rotation has changed, which its stamp shows.
struct Mirror {
    Mirror() = default;

    // With room for the slots that the head can have up to the position `end`.
    Mirror(Scratch& scratch, Head& head, int64_t end);

    std::array<float*, TIERS> tiles{};
};

// Each fills the rows `out` [tokens * group], and adds to the attention that each slot has received.
// `attend_few` needs a width that is its own pitch.
void attend_few(const Head& head, const Chunk& chunk, float* out);
void attend_many(const Head& head, const Chunk& chunk, const Mirror& mirror, float* out);

}  // namespace tkv
