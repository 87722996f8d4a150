// What a row keeps of its last steps, so that their tokens can be taken back.
#pragma once

#include <algorithm>
#include <vector>

#include "tieredkv.h"

namespace tkv {

// The bytes of an arena as they were before they were overwritten.
class UndoLog {
public:
    void save(void* place, int64_t count) {
        if (place == nullptr) return;
        const auto* first = static_cast<const uint8_t*>(place);
        saved.push_back({place, {first, first + count}});
    }

    void restore() const {
        for (auto each = saved.rbegin(); each != saved.rend(); ++each) {
            std::copy(each->bytes.begin(), each->bytes.end(), static_cast<uint8_t*>(each->place));
        }
    }

private:
    struct Saved {
        void* place;
        std::vector<uint8_t> bytes;
    };
    std::vector<Saved> saved;
};

// A chunk that one head has taken: what it overwrote, and all that is needed to take its first tokens again.
struct TapedChunk {
    tkv_span span;  // of just these tokens
    const tkv_head* head;
    float softcap;
    std::vector<float> sink_logits, queries, keys, values;
    UndoLog overwritten;
};

}  // namespace tkv

struct tkv_tape {
    int64_t heads;                                     // the most of any layer
    std::vector<std::vector<tkv::TapedChunk>> tracks;  // [layers * heads], oldest chunk first
};
