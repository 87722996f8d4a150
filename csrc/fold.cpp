// The end of a block under TKV_FOLD: the ring's oldest tokens go into the bank.
#include "merge.h"

namespace tkv {
namespace {

// What a block leaves of each. docs/how-it-works.md explains them, and the Python reference has them too.
constexpr float ATTENTION_DECAY = 0.5F, COUNT_DECAY = 0.97F, PROBE_DECAY = 0.75F;

// The probes are the running mean and mean square of recent queries.
void observe(const Head& head, const float* queries, int64_t count) {
    const int64_t width = head.width;
    const float share = (1 - PROBE_DECAY) / static_cast<float>(head.block * head.group);
    float* __restrict means = head.probe_rows, * __restrict squares = head.probe_rows + width;
    for (const float* query = queries; query < queries + count * head.pitch; query += head.pitch) {
        for (int64_t at = 0; at < width; ++at) {
            means[at] += share * query[at];
            squares[at] += share * query[at] * query[at];
        }
    }
}

void demote(const Head& head, int64_t position, const float*& given_scores) {
    Scratch scratch;
    const int64_t oldest = std::max(head.pins, position - head.recent()), demoted = position - head.ring - oldest;
    const int64_t used = head.bank_used(position - 1);
    Slots slots(scratch, head, used + demoted, 3 * demoted);  // each can leave another slot, which merges into a third

    const std::array<float, STATS> decays{1, 1, ATTENTION_DECAY, COUNT_DECAY, 1};
    for (int stat = 0; stat < STATS; ++stat) {
        const float decay = decays[stat], *kept = head.stats[stat];
        if (kept != nullptr)
            std::transform(kept, kept + used, slots.stats[stat], [=](float each) { return decay * each; });
    }
    if (head.stats[SCORE] != nullptr) {
        const auto fade = static_cast<float>(head.fade);
        float *scores = slots.stats[SCORE], *bias = slots.stats[BIAS];
        for (int64_t slot = 0; slot < used; ++slot) scores[slot] -= bias[slot] > FREE / 2 ? fade : 0;
        if (given_scores != nullptr) {
            std::copy_n(std::exchange(given_scores, given_scores + demoted), demoted, scores + used);
        } else {
            score(head, oldest, demoted, scores + used);
        }
    }
    for (int64_t slot = used; slot < slots.count; ++slot) {
        const int64_t born = oldest + slot - used, source = head.exact_slot(born);
        slots.hold(slot, head.exact, source);
        slots.stats[AGE][slot] = static_cast<float>(position - born);
        slots.stats[COUNT][slot] = 1;
        if (head.ring_received != nullptr) slots.stats[ATTENTION][slot] = head.ring_received[source - head.pins];
    }
    head.event_counts[BIRTHS] += demoted;
    slots.shrink(head.bank);
    slots.store(0);
}

// Past the trained length, old slots are held at an age that the model knows.
void hold_at_cap(const Head& head, int64_t position) {
    Scratch scratch;
    float* key = scratch.take(head.pitch);
    const auto cap = static_cast<float>(head.age_cap);
    for (int64_t slot = 0, used = head.bank_used(position); slot < used; ++slot) {
        const float excess = head.stats[AGE][slot] - cap;
        if (!(excess > 0)) continue;
        head.stats[AGE][slot] = cap;
        // Merged mass always leaks, or it would gather for ever. A single token does so only if the rule says.
        float& bias = head.stats[BIAS][slot];
        bias = head.leaks != 0 ? bias - excess / cap : std::max(bias - excess / cap, std::min(bias, 0.0F));
        if (head.reindex == 0) {
            head.banked[KEYS].read(slot, 1, key);
            head.rotation.to_position(key, 1, head.pitch, excess, 1);
            head.save_slots(slot, 1);
            head.banked[KEYS].write(slot, key);
            head.stamps[BANK].expire(slot);
        }
    }
}

}  // namespace

void fold(Head& head, int64_t position, const float* queries, int64_t tokens, const float*& scores) {
    if (head.merges != 0) observe(head, queries, tokens * head.group);
    if (position % head.block != 0) return;
    if (position - head.ring > head.pins) demote(head, position, scores);
    for (int64_t at = 0; at < head.probe_count * head.width; ++at) head.probe_rows[at] *= PROBE_DECAY;
    if (position >= head.first_cap && (position - head.first_cap) % head.cap_period == 0) hold_at_cap(head, position);
}

}  // namespace tkv
