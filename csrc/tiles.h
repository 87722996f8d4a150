// The slots that a chunk attends to. They are read a tile at a time, and the tiles are cut into splits, which any
// threads attend to. The cuts depend on the slots alone, so the number of threads changes no result.
// Logits are in powers of two.
#pragma once

#include <limits>
#include <numbers>

#include "attend.h"

namespace tkv {

constexpr int64_t LEAST_TILES = 8, MOST_SPLITS = 32;  // in a split, and in a head
constexpr float LOG2_E = std::numbers::log2e_v<float>;

struct Tile {
    Tier tier;
    int64_t first, count;
};

// What a tile's slots add to their logits, and which tokens see them: token t does while 0 <= age + t < reach.
struct Notes {
    float bias[TILE], age[TILE], reach[TILE];
    int32_t distances[TILE];  // that the keys are rotated back by
    bool hides = false;       // some slot from some token
};

// The tiles that a chunk attends to, and what each split of them gives for each query.
class Tiles {
public:
    Tiles(Scratch& scratch, const Head& head, const Chunk& chunk)
        : head(head), chunk(chunk), asked(chunk.tokens * head.group), lanes(round_up(asked, LANES)) {
        sizes[PINNED] = std::min(chunk.position, head.pins);
        sizes[RING] = std::min(chunk.position - sizes[PINNED], head.recent());
        sizes[BANK] = head.bank_used(chunk.position);
        sizes[FRESH] = chunk.tokens;
        for (const int64_t size : sizes) count += blocks_for(size, TILE);
        first_of_bank = count - blocks_for(sizes[BANK], TILE);
        split_tiles = blocks_for(count, std::clamp<int64_t>(count / LEAST_TILES, 1, MOST_SPLITS));
        splits = blocks_for(count, split_tiles);
        tops = scratch.filled(splits * lanes, FREE);
        masses = scratch.filled(splits * lanes);
    }

    // The bank comes last.
    Tile tile(int64_t index) const {
        Tier tier = BANK;
        if (index >= first_of_bank) {
            index -= first_of_bank;
        } else {
            for (tier = PINNED; index * TILE >= sizes[tier]; tier = static_cast<Tier>(tier + 1))
                index -= blocks_for(sizes[tier], TILE);
        }
        return {tier, index * TILE, std::min(TILE, sizes[tier] - index * TILE)};
    }

    int64_t end_of(int64_t split) const { return std::min(count, (split + 1) * split_tiles); }

    // A tile's keys or values.
    Vectors stored(const Tile& tile, Part part) const {
        if (tile.tier == BANK) return head.banked[part].from(tile.first);
        if (tile.tier == FRESH) return chunk.fresh[part].from(tile.first);
        return head.exact[part].from(tile.first + (tile.tier == RING ? head.pins : 0));
    }

    // Where a tile's slots keep the attention that they have received, or null.
    float* received(const Tile& tile) const {
        if (tile.tier != BANK && tile.tier != RING) return nullptr;
        return (tile.tier == BANK ? head.stats[ATTENTION] : head.ring_received) + tile.first;
    }

    void describe(const Tile& tile, Notes& notes) const {
        std::fill(notes.bias + tile.count, notes.bias + TILE, FREE);
        tile.tier == BANK ? describe_bank(tile, notes) : describe_exact(tile, notes);
    }

    // Fills `rows` with some of a tile's keys, rotated.
    void read_keys(const Tile& tile, const Notes& notes, int64_t first, int64_t count, float* rows) const {
        stored(tile, KEYS).read(first, count, rows);
        if (head.reindex != 0) head.rotation.back(rows, count, head.pitch, notes.distances + first);
    }

    // Applies the soft cap, if there is one.
    TKV_INLINE Floats capped(Floats logits) const {
        if (chunk.softcap == 0) return logits;
        const Floats rise = exp2(lesser(fill(100), logits * (2 / chunk.softcap)));
        return (rise - 1) / (rise + 1) * (chunk.softcap * LOG2_E);
    }

    // After the splits: leaves in `tops` and `masses` [lanes] each query's greatest logit and the inverse of its whole
    // sum of weights. Returns what turns each split's weights into attention [splits, lanes].
    float* join(Scratch& scratch) {
        float* shares = scratch.take(splits * lanes);
        for (int64_t lane = 0; lane < lanes; lane += LANES) {
            Floats sink = fill(-std::numeric_limits<float>::infinity());
            for (int each = 0; each < LANES && chunk.sink_logits != nullptr; ++each) {
                sink[each] = chunk.sink_logits[(lane + each) % head.group] * LOG2_E;
            }
            Floats top = sink;
            for (int64_t at = lane; at < splits * lanes; at += lanes) top = greater(top, load(tops + at));
            Floats mass = exp2(sink - top);
            for (int64_t at = lane; at < splits * lanes; at += lanes) {
                store(shares + at, exp2(load(tops + at) - top));
                mass += load(shares + at) * load(masses + at);
            }
            for (int64_t at = lane; at < splits * lanes; at += lanes) store(shares + at, load(shares + at) / mass);
            store(tops + lane, top);
            store(masses + lane, 1 / mass);
        }
        return shares;
    }

    // How much one query's attention counts for in what a slot has received over a block.
    float query_weight() const { return 1 / static_cast<float>(head.block * head.group); }

    const Head& head;
    const Chunk& chunk;
    int64_t asked, lanes;  // the queries, and that number in whole vectors
    int64_t count = 0, first_of_bank, split_tiles, splits;
    float *tops, *masses;  // [splits, lanes]: the greatest logit, and the sum of weights relative to it

private:
    void describe_bank(const Tile& tile, Notes& notes) const {
        const auto leaked = static_cast<float>(head.leak_rate * static_cast<double>(chunk.position % EPOCH));
        const auto beta = static_cast<float>(head.beta) * LOG2_E;
        const float* stored = head.stats[BIAS] + tile.first;
        for (const Stat stat : {BIAS, AGE}) prefetch_past(head.stats[stat] + tile.first, TILE * sizeof(float), 512);
        if (tile.count < TILE) stored = std::copy_n(stored, tile.count, notes.bias) - tile.count;
        for (int64_t slot = 0; slot < TILE; slot += LANES) {
            store(notes.bias + slot,
                  load(stored + slot) > FREE / 2 ? beta * (load(stored + slot) - leaked) : fill(FREE));
        }
        if (head.reindex != 0) {
            head.find_distances(head.stats[AGE] + tile.first, tile.count, head.block - 1, chunk.lead, notes.distances);
        } else {
            std::fill_n(notes.distances, TILE, 0);
        }
        notes.hides = false;
    }

    void describe_exact(const Tile& tile, Notes& notes) const {
        const int64_t position = chunk.position, recent = head.recent(), ahead = head.block - 1 - position % head.block;
        const bool holds_pins = head.reindex != 0 && position >= head.pins_held_from;
        const int64_t newest = tile.tier == RING ? (position - 1 - head.pins) % recent : 0;
        notes.hides = false;
        for (int64_t at = 0; at < tile.count; ++at) {
            const int64_t slot = tile.first + at;
            int64_t age = -slot, reach = position >= head.pins ? recent : head.window;
            if (tile.tier == PINNED) {
                age += holds_pins ? head.pins_held_at - ahead : position;
                reach = head.window;
            } else if (tile.tier == RING) {
                age += 1 + newest + (slot > newest ? recent : 0);
                if (age > head.ring + head.block - 1 - ahead) reach = 0;  // demoted, but not yet overwritten
            }
            notes.bias[at] = 0;
            notes.age[at] = static_cast<float>(age);
            notes.reach[at] = static_cast<float>(reach);
            notes.distances[at] =
                static_cast<int32_t>(head.reindex * (std::min(age + ahead, head.max_age) + chunk.lead));
            notes.hides |= age < 0 || age + chunk.tokens > reach;
        }
        std::fill(notes.age + tile.count, notes.age + TILE, 0.0F);
        std::fill(notes.reach + tile.count, notes.reach + TILE, 0.0F);
    }

    std::array<int64_t, TIERS> sizes{};
};

TKV_INLINE Floats if_visible(Floats logits, Floats distance, Floats reach) {
    return ((distance >= 0) & (distance < reach)) ? logits : fill(FREE);
}

}  // namespace tkv
