// Making room in a bank: which slots leave, and what they merge into. docs/how-it-works.md gives the rules.
#pragma once

#include "head.h"

namespace tkv {

// Slots on their way into a head's bank, of which there may be more than it holds.
//
// A slot's key and value are held here as floats if it is new or has changed. The rest are still in the bank, under the
// same number. While slots merge, keys are compared and pooled as queries see them, after rotation.
class Slots {
public:
    // They begin with zero statistics, and none is held. Up to `most_held` can come to be.
    Slots(Scratch& scratch, const Head& head, int64_t count, int64_t most_held);

    // Gives a slot a key and a value.
    void hold(int64_t slot, const std::array<Vectors, 2>& source, int64_t index);

    // Drops or merges slots until there are at most `capacity`.
    void shrink(int64_t capacity);

    // Writes them to the bank, from the slot `first` on. Unless that is 0, all must be held.
    void store(int64_t first) const;

    std::array<float*, STATS> stats{};
    int64_t count;

private:
    template <class Number>
    class Costs;

    // The slots that leave, and the survivor that each joins.
    struct Merges {
        int64_t count;
        int32_t *sources, *targets;
    };

    void make_room(int64_t surplus);
    void choose_merges(const float* weights, const int32_t* candidates, int64_t wanted, Merges merges) const;
    void choose_pools(const float* ranks, Merges merges) const;
    float* weigh(Scratch& scratch) const;
    float* rank_by_score(Scratch& scratch) const;
    void read(Part part, int64_t first, int64_t some, float* rows) const;
    void rotate(int64_t slot, float direction) const;
    void pool(int64_t target, Merges merges);
    void offset_rounding(int64_t slot, int64_t stored_at) const;
    float* held_row(int64_t slot);

    const Head& head;
    float** held;  // for each slot its key's row and then its value's, or null
    float* spare;  // rows for the slots that come to be held
    bool is_rotated = false;
};

}  // namespace tkv
