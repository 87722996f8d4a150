// A layer as the kernels keep it, and one of its heads in one row's arena.
#pragma once

#include <array>
#include <climits>
#include <optional>

#include "rotation.h"
#include "tape.h"

namespace tkv {

// The bias of a free slot. It is finite, so that sums over free slots give no NaN.
constexpr float FREE = -1e30F;
constexpr float AGE_ROUNDING = 0.49F;     // not a half, at which the mean of two whole ages would be a tie
constexpr int64_t CHUNK = 32;             // the most tokens that attend at once
constexpr int64_t EPOCH = 1024;           // a TKV_CLUSTER slot stores its log mass as it stood when the epoch began
constexpr int64_t MOST_LEAD = 1024;       // see Chunk::lead
constexpr int64_t NOVELTY_REGISTERS = 4;  // beside the mean key. No other rule that repacks has registers

enum Part { KEYS, VALUES };
enum Stat { BIAS, AGE, ATTENTION, COUNT, SCORE, STATS };
enum Event { BIRTHS, MERGES, NERODE_MERGES, DEATHS, REFUSALS };
enum Tier { PINNED, RING, FRESH, BANK, TIERS };  // FRESH are the tokens that are attending

// How the kernels score one head's tokens.
struct Scorer {
    float novelty_weight = 0;
    int64_t units = 0;  // the linear term and the hidden units, or 0 if novelty is all
    // A row of the units padded to whole vectors, for each dimension of a key's row and then of a value's.
    std::vector<float> weights;
    std::vector<float> biases, gains;
};

}  // namespace tkv

struct tkv_layer {
    std::vector<tkv_head> heads;
    std::vector<std::optional<tkv::Scorer>> scorers;  // by the heads' index
    std::shared_ptr<const tkv::Rotation> rotation;
};

namespace tkv {

// For each slot of a tier, the distance by which a prefill's copy of it was rotated. See Mirror.
struct Stamps {
    static constexpr int32_t STALE = -1;
    int32_t* distances = nullptr;
    int64_t count = 0;

    void expire(int64_t slot) const {
        if (slot < count) distances[slot] = STALE;
    }
};

struct Head : tkv_head {
    Head(Scratch& scratch, const tkv_layer& layer, const tkv_head& record, uint8_t* arena);

    const Rotation& rotation;
    const std::optional<Scorer>& scorer;
    int64_t pitch;
    std::array<Vectors, 2> exact;   // by Part: the pinned tokens, and then the ring and the open block in a circle
    std::array<Vectors, 2> banked;  // by Part
    Vectors stored_ranges;          // the centre and spread of keys, and then of values
    // These are null where the head lacks them.
    std::array<float*, STATS> stats;
    float *ring_received, *probe_rows, *register_numbers;
    int64_t* event_counts;
    std::array<Stamps, TIERS> stamps{};
    UndoLog* undo = nullptr;  // if the chunk may be taken back

    int64_t recent() const { return ring + block; }
    int64_t exact_slot(int64_t position) const {
        return position < pins ? position : pins + (position - pins) % recent();
    }

    // How many bank slots can be occupied when the token at `position` attends.
    int64_t bank_used(int64_t position) const {
        return std::clamp<int64_t>(position - position % block - ring - pins, 0, bank);
    }

    // Call it before writing to a bank slot's key or value.
    void save_slots(int64_t first, int64_t slots) const {
        if (undo == nullptr) return;
        for (const Vectors& part : banked) undo->save(part.at(first), slots * part.stride);
    }

    bool is_occupied(int64_t slot) const { return stats[BIAS][slot] > FREE / 2; }

    // Whether its products may be in 16-bit integers, which lose less than its storage does.
    bool is_narrow() const { return dtype != TKV_FLOAT32; }
    bool has_short_products() const { return HAS_FAST_DOTS && is_narrow(); }

    // The bank's keys in integers, if they can be read so.
    std::optional<CodedKeys> coded_keys(Scratch& scratch) const {
        if (!is_narrow() || reindex == 0 || !rotation.suits_integers(banked[KEYS])) return {};
        return CodedKeys(scratch, banked[KEYS], rotation);
    }

    // The distances that keys are rotated by, for their ages plus `ahead`, and then plus `lead`.
    void find_distances(const float* __restrict ages, int64_t slots, int64_t ahead, int64_t lead,
                        int32_t* __restrict out) const {
        const auto oldest = static_cast<int32_t>(max_age), added = static_cast<int32_t>(lead);
        const float rounding = static_cast<float>(ahead) + AGE_ROUNDING, most = static_cast<float>(oldest);
        const auto find = [&](Floats some) {
            const Floats within = greater(lesser(some + rounding, fill(most)), Floats{});  // NaN counts as the oldest
            return lesser(__builtin_convertvector(within, Ints), fill_ints(oldest)) + added;
        };
        int64_t slot = 0;
        for (; slot + LANES <= slots; slot += LANES) store(out + slot, find(load(ages + slot)));
        for (; slot < slots; ++slot) out[slot] = find(fill(ages[slot]))[0];
    }

    int32_t distance_of(float slot_age, int64_t ahead) const {
        int32_t distance = 0;
        find_distances(&slot_age, 1, ahead, 0, &distance);
        return distance;
    }

    void free(int64_t slot) const {
        stats[BIAS][slot] = FREE;
        for (const Stat stat : {ATTENTION, COUNT, SCORE}) {
            if (stats[stat] != nullptr) stats[stat][slot] = 0;
        }
    }
};

// What the policies do once a chunk has been stored. `position` is that of the next token, and `queries` are the
// chunk's rows, scaled and rotated. `scores` are those of the tokens that are demoted, or null; it moves past them.
void fold(Head& head, int64_t position, const float* queries, int64_t tokens, const float*& scores);
void cluster(Head& head, int64_t position, const float* queries);

// The scores of `count` tokens of the ring, from the position `oldest` on.
void score(const Head& head, int64_t oldest, int64_t count, float* scores);

}  // namespace tkv
