// A head's tiles are cut into splits, which any threads attend to, and the splits' results are then joined. The cuts
// depend on the slots alone, so the number of threads changes no result. Logits are in powers of two.
#include "attend.h"

#include <limits>
#include <numbers>

namespace tkv {
namespace {

constexpr int64_t LEAST_TILES = 8, MOST_SPLITS = 32;  // in a split, and in a head
constexpr int64_t FEW_QUERIES = 8;                    // that are quicker one by one than across the lanes
constexpr int64_t MIRROR_BYTES = int64_t{32} << 20;   // for each tier. Slots past that are decoded for every block
constexpr float LOG2_E = std::numbers::log2e_v<float>;
// The largest weight and value as integers. A tile's sum of their products fits in 32 bits.
constexpr float FULL_WEIGHT = 32767, FULL_VALUE = 65535 / TILE;  // NOLINT(bugprone-integer-division)

bool uses_integers(const Head& head) { return HAS_FAST_DOTS && head.is_narrow(); }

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
        split_tiles = blocks_for(count, std::clamp<int64_t>(count / LEAST_TILES, 1, MOST_SPLITS));
        splits = blocks_for(count, split_tiles);
        tops = scratch.filled(splits * lanes, FREE);
        masses = scratch.filled(splits * lanes);
    }

    Tile tile(int64_t index) const {
        for (const Tier tier : {PINNED, RING, FRESH}) {
            if (index * TILE < sizes[tier]) return {tier, index * TILE, std::min(TILE, sizes[tier] - index * TILE)};
            index -= blocks_for(sizes[tier], TILE);
        }
        return {BANK, index * TILE, std::min(TILE, sizes[BANK] - index * TILE)};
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
        tile.tier == BANK ? describe_bank(tile, notes) : describe_exact(tile, notes);
        std::fill(notes.bias + tile.count, notes.bias + TILE, FREE);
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
    int64_t count = 0, split_tiles, splits;
    float *tops, *masses;  // [splits, lanes]: the greatest logit, and the sum of weights relative to it

private:
    void describe_bank(const Tile& tile, Notes& notes) const {
        const float* __restrict bias = head.stats[BIAS] + tile.first, * __restrict age = head.stats[AGE] + tile.first;
        const auto leaked = static_cast<float>(head.leak_rate * static_cast<double>(chunk.position % EPOCH));
        const auto beta = static_cast<float>(head.beta) * LOG2_E, ahead = static_cast<float>(head.block - 1);
        const int64_t count = tile.count;
        const auto lead = static_cast<int32_t>(chunk.lead), rotates = static_cast<int32_t>(head.reindex);
        for (int64_t slot = 0; slot < count; ++slot) {
            notes.bias[slot] = bias[slot] > FREE / 2 ? beta * (bias[slot] - leaked) : FREE;
            notes.distances[slot] = rotates * (head.distance_of(age[slot] + ahead) + lead);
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
    return (distance >= 0) & (distance < reach) ? logits : fill(FREE);
}

// The bank's keys in integers, if they can be read so.
std::optional<CodedKeys> coded_keys(Scratch& scratch, const Head& head) {
    if (!head.is_narrow() || head.reindex == 0 || !head.rotation.suits_integers(head.banked[KEYS])) return {};
    return CodedKeys(scratch, head.banked[KEYS], head.rotation);
}

// Decoding. A token's few queries would leave most lanes idle, so the lanes run along the width.
class OneByOne {
public:
    OneByOne(Scratch& scratch, Tiles& tiles)
        : tiles(tiles),
          head(tiles.head),
          pitch(head.pitch),
          coded(coded_keys(scratch, head)),
          short_queries(Rows<int16_t>::in(scratch, tiles.asked, pitch)),
          columns(tiles.count * TILE),
          weights(scratch.take(tiles.asked * columns)),
          sums(scratch.filled(tiles.splits * tiles.asked * pitch)) {
        if (coded) short_queries.set(0, tiles.asked, tiles.chunk.queries);
    }

    void attend(int64_t split) const {
        Scratch scratch;
        const int64_t first = split * tiles.split_tiles, end = tiles.end_of(split);
        float* keys = scratch.filled(TILE * pitch);
        const Rows<int16_t> short_keys{reinterpret_cast<int16_t*>(scratch.filled(TILE * pitch / 2)),
                                       scratch.filled(TILE), nullptr, pitch};
        for (int64_t index = first; index < end; ++index) find_logits(index, keys, short_keys);
        for (int64_t query = 0; query < tiles.asked; ++query) {
            float* row = weights + query * columns;
            Floats top = fill(FREE), mass{};
            for (int64_t at = first * TILE; at < end * TILE; at += LANES) top = greater(load(row + at), top);
            const float highest = tiles.tops[split * tiles.lanes + query] = greatest(top);
            for (int64_t at = first * TILE; at < end * TILE; at += LANES) {
                store(row + at, exp2(load(row + at) - highest));
                mass += load(row + at);
            }
            tiles.masses[split * tiles.lanes + query] = total(mass);
        }
        for (int64_t index = first; index < end;) {
            Tile run = tiles.tile(index);  // and the tiles after it in the same tier
            const int64_t start = index;
            while (++index < end && tiles.tile(index).tier == run.tier) run.count += tiles.tile(index).count;
            add_values(tiles.stored(run, VALUES), run.count, weights + start * TILE,
                       sums + split * tiles.asked * pitch);
        }
    }

    void finish(const float* shares, float* out) const {
        std::fill_n(out, tiles.asked * pitch, 0.0F);
        for (int64_t split = 0; split < tiles.splits; ++split) {
            for (int64_t query = 0; query < tiles.asked; ++query) {
                const float share = shares[split * tiles.lanes + query];
                const float* partial = sums + (split * tiles.asked + query) * pitch;
                float* row = out + query * pitch;
                for (int64_t at = 0; at < pitch; at += LANES)
                    store(row + at, load(row + at) + share * load(partial + at));
            }
        }
        for (int64_t index = 0; index < tiles.count && head.stats[ATTENTION] != nullptr; ++index) {
            const Tile tile = tiles.tile(index);
            float* __restrict received = tiles.received(tile);
            for (int64_t query = 0; query < tiles.asked && received != nullptr; ++query) {
                const float share = shares[index / tiles.split_tiles * tiles.lanes + query] * tiles.query_weight();
                const float* row = weights + query * columns + index * TILE;
                for (int64_t slot = 0; slot < tile.count; ++slot) received[slot] += share * row[slot];
            }
        }
    }

private:
    // The dot products of a query with LANES rows.
    template <class Number>
    TKV_INLINE Floats dots(const Number* query, const Number* rows) const {
        Sums<Number> products[LANES] = {};
        for (int64_t at = 0; at < pitch; at += LANES * PER_CELL<Number>) {
            const auto factor = load<Sums<Number>>(query + at);
#pragma GCC unroll 16
            for (int64_t row = 0; row < LANES; ++row) {
                products[row] = add_products(products[row], factor, load<Sums<Number>>(rows + row * pitch + at));
            }
        }
        return to_floats(totals(products));
    }

    void find_logits(int64_t index, float* keys, const Rows<int16_t>& short_keys) const {
        const Tile tile = tiles.tile(index);
        const bool in_integers = coded && tile.tier == BANK;
        const Vectors stored_keys = tiles.stored(tile, KEYS), stored_values = tiles.stored(tile, VALUES);
        const float* queries = tile.tier == PINNED ? tiles.chunk.pin_queries : tiles.chunk.queries;
        Notes notes;
        tiles.describe(tile, notes);
        for (int64_t at = 0; at < TILE; at += LANES) {
            const int64_t some = std::clamp<int64_t>(tile.count - at, 0, LANES);
            for (int64_t slot = at; slot < at + some; ++slot) {
                if (!in_integers) stored_keys.prefetch(slot + TILE / 2);
                stored_values.prefetch(slot);
            }
            if (in_integers) {
                coded->read(tile.first + at, some, notes.distances + at, short_keys, 0);
            } else if (some > 0) {
                tiles.read_keys(tile, notes, at, some, keys);
            }
            for (int64_t query = 0; query < tiles.asked; ++query) {
                Floats logits = in_integers ? dots(short_queries.numbers + query * pitch, short_keys.numbers) *
                                                  load(short_keys.scales) * short_queries.scales[query]
                                            : dots(queries + query * pitch, keys);
                logits = tiles.capped(logits * LOG2_E) + load(notes.bias + at);
                if (notes.hides) {
                    const int64_t token = query / head.group;
                    logits =
                        if_visible(logits, load(notes.age + at) + static_cast<float>(token), load(notes.reach + at));
                }
                store(weights + query * columns + index * TILE + at, logits);
            }
        }
    }

    // Adds the weighted values to `out`, straight from their storage. Codes' scales go into the weights, and their
    // ranges come last.
    void add_values(const Vectors& values, int64_t count, const float* given, float* out) const {
        Scratch scratch;
        const int64_t asked = tiles.asked, padded = round_up(count, LANES);
        const bool has_codes = is_coded(values.format);
        float *raw = scratch.filled(asked * pitch), *scaled = scratch.take(asked * padded);
        float* scales = scratch.filled(padded, 1.0F);
        for (int64_t slot = 0; slot < count && has_codes; ++slot) scales[slot] = values.scale(slot);
        float *masses = scratch.take(asked), *scaled_masses = scratch.take(asked);
        for (int64_t query = 0; query < asked; ++query) {
            Floats mass{}, scaled_mass{};
            for (int64_t at = 0; at < padded; at += LANES) {  // the slots past the last have no weight
                const Floats weight = load(given + query * columns + at);
                store(scaled + query * padded + at, weight * load(scales + at));
                mass += weight;
                scaled_mass += weight * load(scales + at);
            }
            masses[query] = total(mass);
            scaled_masses[query] = total(scaled_mass);
        }
        for (int64_t first = 0; first < count; first += TILE) {
            for (int64_t query = 0, some = 0; query < asked; query += some) {
                some = asked - query == 4 ? 2 : std::min<int64_t>(3, asked - query);
                const Block block{values.from(first), std::min(TILE, count - first), scaled + query * padded + first,
                                  padded, raw + query * pitch};
                with_format(values.format, [&](auto format) {
                    some == 3 ? block.add<format, 3>() : some == 2 ? block.add<format, 2>() : block.add<format, 1>();
                });
            }
        }
        for (int64_t query = 0; query < asked; ++query) {
            for (int64_t at = 0; at < pitch; at += LANES) {
                Floats value = load(raw + query * pitch + at);
                if (has_codes) {
                    value -= top_code(values.format) / 2 * scaled_masses[query];
                    value = load(values.centre + at) * masses[query] + load(values.spread + at) * value;
                }
                store(out + query * pitch + at, load(out + query * pitch + at) + value);
            }
        }
    }

    // Some values, and the weights and sums of a few queries.
    struct Block {
        Vectors values;
        int64_t count;
        const float* weights;
        int64_t weight_step;
        float* sums;

        template <int FORMAT, int QUERIES>
        void add() const {
            const int64_t half = values.width / 2;
            int64_t at = 0;
            for (; at + SHORT_LANES <= half; at += SHORT_LANES) add_at<FORMAT, QUERIES, 2>(at, half);
            if (at < half) add_at<FORMAT, QUERIES, 1>(at, half);
        }

        template <int FORMAT, int QUERIES, int VECTORS>
        TKV_INLINE void add_at(int64_t at, int64_t half) const {
            Floats lows[QUERIES][VECTORS] = {}, highs[QUERIES][VECTORS] = {};
            for (int64_t slot = 0; slot < count; ++slot) {
#pragma GCC unroll 2
                for (int64_t j = 0; j < VECTORS; ++j) {
                    const auto [low, high] = load_halves<FORMAT>(values.at(slot), at + j * LANES, half);
#pragma GCC unroll 3
                    for (int64_t i = 0; i < QUERIES; ++i) {
                        lows[i][j] += weights[i * weight_step + slot] * low;
                        highs[i][j] += weights[i * weight_step + slot] * high;
                    }
                }
            }
#pragma GCC unroll 3
            for (int64_t i = 0; i < QUERIES; ++i) {
#pragma GCC unroll 2
                for (int64_t j = 0; j < VECTORS; ++j) {
                    float* sum = sums + i * 2 * half + at + j * LANES;
                    store(sum, load(sum) + lows[i][j]);
                    store(sum + half, load(sum + half) + highs[i][j]);
                }
            }
        }
    };

    Tiles& tiles;
    const Head& head;
    int64_t pitch;
    std::optional<CodedKeys> coded;
    Rows<int16_t> short_queries;
    int64_t columns;
    float* weights;  // [queries, columns], relative to their split's top
    float* sums;     // [splits, queries, pitch]
};

// A tile made ready for products, in `floats(pitch)` floats' worth of memory.
template <class Number>
struct Packed {
    static int64_t floats(int64_t pitch) { return 3 * TILE + 2 * TILE * pitch / PER_CELL<Number>; }

    Packed(float* memory, int64_t pitch)
        : keys{reinterpret_cast<Number*>(memory + 3 * TILE), memory, memory + TILE, pitch},
          values(keys.numbers + TILE * pitch),
          value_scales(memory + 2 * TILE) {}

    // `first` is even. Rows of integers lie in pairs, with the two numbers of each dimension side by side.
    void set_values(int64_t first, int64_t count, const float* rows) const {
        const int64_t pitch = keys.pitch;
        if constexpr (IS_INTEGER<Number>) {
            for (int64_t slot = 0; slot < count; slot += 2) {
                const float *even = rows + slot * pitch, *odd = slot + 1 < count ? even + pitch : even;
                const float even_scale = value_scales[first + slot] = scale_of(even);
                const float odd_scale = value_scales[first + slot + 1] = scale_of(odd);
                const float even_factor = 1 / even_scale, odd_factor = 1 / odd_scale;
                for (int64_t at = 0; at < pitch; at += LANES) {
                    const Shorts pairs = to_pairs(load(even + at) * even_factor, load(odd + at) * odd_factor);
                    store(values + (first + slot) * pitch + 2 * at, pairs);
                }
            }
        } else {
            std::copy_n(rows, count * pitch, values + first * pitch);
        }
    }

    TKV_INLINE float scale_of(const float* row) const {
        Ints largest{};
        for (int64_t at = 0; at < keys.pitch; at += LANES) largest = greater(largest, magnitude_bits(load(row + at)));
        return std::bit_cast<float>(greatest(largest)) * (1 / FULL_VALUE) + 1e-30F;
    }

    Rows<Number> keys;
    Number* values;
    float* value_scales;
};

// Prefill. The queries lie across the lanes, and each tile takes two matrix products.
template <class Number>
class AcrossLanes {
public:
    AcrossLanes(Scratch& scratch, Tiles& tiles, const Mirror& mirror)
        : tiles(tiles),
          head(tiles.head),
          mirror(mirror),
          pitch(head.pitch),
          lanes(tiles.lanes),
          coded(IS_INTEGER<Number> ? coded_keys(scratch, head) : std::nullopt),
          queries(laid_out(scratch, tiles.chunk.queries)),
          pin_queries(tiles.chunk.pin_queries == tiles.chunk.queries ? queries
                                                                     : laid_out(scratch, tiles.chunk.pin_queries)),
          tokens(scratch.take(lanes)),
          sums(scratch.take(tiles.splits * pitch * lanes)),
          kept(head.stats[ATTENTION] != nullptr ? scratch.take(tiles.count * (TILE + 1) * lanes) : nullptr) {
        for (int64_t lane = 0; lane < lanes; ++lane) {
            const int64_t token = std::min(lane, tiles.asked - 1) / head.group;
            tokens[lane] = static_cast<float>(token);
        }
    }

    void attend(int64_t split) const {
        Scratch scratch;
        float *spare = scratch.take(Packed<Number>::floats(pitch)), *rows = scratch.take(TILE * pitch);
        float *own_weights = scratch.take((TILE + 1) * lanes), *factors = scratch.take(2 * lanes);
        auto* cells = scratch.take<Number>(TILE * lanes);
        float* partial = sums + split * pitch * lanes;
        std::fill_n(partial, pitch * lanes, 0.0F);
        for (int64_t index = split * tiles.split_tiles; index < tiles.end_of(split); ++index) {
            const Tile tile = tiles.tile(index);
            Notes notes;
            tiles.describe(tile, notes);
            const Packed<Number> packed = pack(tile, notes, spare, rows);
            float* weights = kept != nullptr ? kept + index * (TILE + 1) * lanes : own_weights;
            find_logits(tile, notes, packed.keys, weights);
            weigh(tile.count, packed.value_scales, split, weights, cells, factors);
            const Number* right = cells;
            if constexpr (!IS_INTEGER<Number>) right = weights;
            const int64_t step = lanes;
            Product<Number>{packed.values, 1, pitch, right, pitch, blocks_for(tile.count, PER_CELL<Number>), step}.each(
                [=](int64_t at, int64_t lane, Floats added) {
                    float* sum = partial + at * step + lane;
                    store(sum, load(sum) * load(factors + lane) + added * load(factors + step + lane));
                });
        }
    }

    void finish(const float* shares, float* out) const {
        for (int64_t at = 0; at < pitch; ++at) {
            for (int64_t lane = 0; lane < lanes; lane += LANES) {
                Floats sum{};
                for (int64_t split = 0; split < tiles.splits; ++split) {
                    sum += load(shares + split * lanes + lane) * load(sums + (split * pitch + at) * lanes + lane);
                }
                store(sums + at * lanes + lane, sum);
            }
            for (int64_t query = 0; query < tiles.asked; ++query) out[query * pitch + at] = sums[at * lanes + query];
        }
        if (kept == nullptr) return;
        for (int64_t lane = 0; lane < lanes; ++lane) {
            tiles.masses[lane] = lane < tiles.asked ? tiles.masses[lane] * tiles.query_weight() : 0;
        }
        Team::share(tiles.splits, [&](int64_t split) {
            for (int64_t index = split * tiles.split_tiles; index < tiles.end_of(split); ++index) add_received(index);
        });
    }

private:
    struct Queries {
        const Number* cells;
        const float* scales;
    };

    Queries laid_out(Scratch& scratch, const float* given) const {
        const auto rows = Rows<Number>::in(scratch, tiles.asked, pitch);
        rows.set(0, tiles.asked, given);
        for (int64_t lane = 0; lane < lanes; ++lane) rows.scales[lane] *= LOG2_E;
        return {rows.across(scratch, tiles.asked, lanes), rows.scales};
    }

    // The tile from the mirror, brought up to date; or else made in `spare`.
    Packed<Number> pack(const Tile& tile, const Notes& notes, float* spare, float* rows) const {
        const Stamps& stamps = head.stamps[tile.tier];
        const bool is_mirrored = tile.first < stamps.count;
        const int64_t size = Packed<Number>::floats(pitch);
        const Packed<Number> packed(is_mirrored ? mirror.tiles[tile.tier] + tile.first / TILE * size : spare, pitch);
        const auto refresh = [&](int64_t first, int64_t count) {
            if (coded && tile.tier == BANK) {
                if constexpr (IS_INTEGER<Number>) {
                    coded->read(tile.first + first, count, notes.distances + first, packed.keys, first);
                }
            } else {
                tiles.read_keys(tile, notes, first, count, rows);
                packed.keys.set(first, count, rows);
            }
            tiles.stored(tile, VALUES).read(first, count, rows);
            packed.set_values(first, count, rows);
        };
        if (!is_mirrored) {
            refresh(0, tile.count);
            return packed;
        }
        int32_t* known = stamps.distances + tile.first;
        if (std::equal(known, known + tile.count, notes.distances)) return packed;
        const auto is_stale = [&](int64_t pair) {
            return !std::equal(known + pair, known + std::min(pair + 2, tile.count), notes.distances + pair);
        };
        for (int64_t first = 0, end = 0; first < tile.count; first = end + 2) {
            for (end = first; end < tile.count && is_stale(end);) end += 2;
            if (end > first) refresh(first, std::min(end, tile.count) - first);
        }
        std::copy_n(notes.distances, tile.count, known);
        return packed;
    }

    // Fills `logits` [slots, lanes].
    void find_logits(const Tile& tile, const Notes& notes, const Rows<Number>& keys, float* logits) const {
        static constexpr float NO_BIAS[TILE] = {};
        const bool is_plain = !notes.hides && tiles.chunk.softcap == 0;
        const Queries asking = tile.tier == PINNED ? pin_queries : queries;
        const float *bias = is_plain ? notes.bias : NO_BIAS, *scales = keys.scales;
        const int64_t step = lanes;
        dots(keys, tile.count, asking.cells, step).each([=](int64_t slot, int64_t lane, Floats product) {
            store(logits + slot * step + lane, product * load(asking.scales + lane) * scales[slot] + bias[slot]);
        });
        for (int64_t slot = 0; slot < tile.count && !is_plain; ++slot) {
            for (int64_t lane = 0; lane < step; lane += LANES) {
                Floats logit = tiles.capped(load(logits + slot * step + lane)) + notes.bias[slot];
                if (notes.hides)
                    logit = if_visible(logit, load(tokens + lane) + notes.age[slot], fill(notes.reach[slot]));
                store(logits + slot * step + lane, logit);
            }
        }
    }

    // Turns a tile's logits into weights relative to its own top, which it stores in the row after the tile's. In
    // integers it also fills `cells`, with the values' scales taken in. `factors` [2, lanes] are what the split's
    // sums so far, and this tile's, are then to be multiplied by.
    void weigh(int64_t count, const float* value_scales, int64_t split, float* weights, Number* cells,
               float* factors) const {
        float shares[TILE] = {}, widest = 1;
        if constexpr (IS_INTEGER<Number>) {
            int32_t largest = 0;  // as bits, which keeps a NaN
            for (int64_t slot = 0; slot < count; ++slot) {
                largest = std::max(largest, std::bit_cast<int32_t>(value_scales[slot]) & 0x7FFFFFFF);
            }
            widest = std::bit_cast<float>(largest) / FULL_WEIGHT;
            for (int64_t slot = 0; slot < count; ++slot) shares[slot] = value_scales[slot] * (1 / widest);
        }
        const int64_t step = lanes, even = round_up(count, 2);
        std::fill(weights + count * step, weights + even * step, 2 * FREE);
        for (int64_t lane = 0; lane < step; lane += LANES) {
            float* column = weights + lane;
            Floats top = fill(FREE), odd_top = top, mass{};
            for (int64_t slot = 0; slot < even; slot += 2) {
                top = greater(load(column + slot * step), top);
                odd_top = greater(load(column + (slot + 1) * step), odd_top);
            }
            top = greater(top, odd_top);
            for (int64_t slot = 0; slot < even; slot += 2) {
                const Floats one = exp2<IS_INTEGER<Number>>(load(column + slot * step) - top);
                const Floats other = exp2<IS_INTEGER<Number>>(load(column + (slot + 1) * step) - top);
                mass += one + other;
                store(column + slot * step, one);
                store(column + (slot + 1) * step, other);
                if constexpr (IS_INTEGER<Number>) {
                    store(cells + slot * step + 2 * lane, to_pairs(one * shares[slot], other * shares[slot + 1]));
                }
            }
            float *split_top = tiles.tops + split * step + lane, *split_mass = tiles.masses + split * step + lane;
            const Floats highest = greater(top, load(split_top));
            const Floats before = exp2(load(split_top) - highest), own = exp2(top - highest);
            store(split_top, highest);
            store(split_mass, load(split_mass) * before + mass * own);
            store(column + TILE * step, top);
            store(factors + lane, before);
            store(factors + step + lane, own * widest);
        }
    }

    void add_received(int64_t index) const {
        const Tile tile = tiles.tile(index);
        float* received = tiles.received(tile);
        if (received == nullptr) return;
        float *weights = kept + index * (TILE + 1) * lanes, *shares = weights + TILE * lanes;
        for (int64_t lane = 0; lane < lanes; lane += LANES) {
            store(shares + lane, exp2(load(shares + lane) - load(tiles.tops + lane)) * load(tiles.masses + lane));
        }
        for (int64_t slot = 0; slot < tile.count; ++slot) received[slot] += dot(weights + slot * lanes, shares, lanes);
    }

    Tiles& tiles;
    const Head& head;
    const Mirror& mirror;
    int64_t pitch, lanes;
    std::optional<CodedKeys> coded;
    Queries queries, pin_queries;
    float* tokens;  // [lanes]: each query's token within the chunk
    float* sums;    // [splits, pitch, lanes]
    float* kept;    // every tile's weights, if the head counts the attention that its slots receive
};

template <class Method>
void attend_by(Scratch& scratch, Tiles& tiles, const Method& method, float* out) {
    Team::share(tiles.splits, [&](int64_t split) { method.attend(split); });
    method.finish(tiles.join(scratch), out);
}

}  // namespace

Mirror::Mirror(Scratch& scratch, Head& head, int64_t end) {
    const int64_t size = uses_integers(head) ? Packed<int16_t>::floats(head.pitch) : Packed<float>::floats(head.pitch);
    for (const auto& [tier, slots] :
         {std::pair(PINNED, std::min(end, head.pins)), std::pair(RING, std::min(end, head.recent())),
          std::pair(BANK, head.bank_used(end))}) {
        const int64_t count = std::min(blocks_for(slots, TILE), MIRROR_BYTES / 4 / size);
        tiles[tier] = scratch.take(count * size);
        head.stamps[tier] = {scratch.filled(count * TILE, Stamps::STALE), count * TILE};
    }
}

void attend(const Head& head, const Chunk& chunk, const Mirror& mirror, float* out) {
    Scratch scratch;
    Tiles tiles(scratch, head, chunk);
    if (head.pitch == head.width && (chunk.tokens == 1 || tiles.asked <= FEW_QUERIES)) {
        attend_by(scratch, tiles, OneByOne(scratch, tiles), out);
    } else if (uses_integers(head)) {
        attend_by(scratch, tiles, AcrossLanes<int16_t>(scratch, tiles, mirror), out);
    } else {
        attend_by(scratch, tiles, AcrossLanes<float>(scratch, tiles, mirror), out);
    }
}

}  // namespace tkv
