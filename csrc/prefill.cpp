// Attention for many queries. They lie across the lanes, and each tile takes two matrix products.
#include "tiles.h"

namespace tkv {
namespace {

constexpr int64_t MIRROR_BYTES = int64_t{32} << 20;  // for each tier. Slots past that are decoded for every block
// The largest weight and value as integers. A tile's sum of their products fits in 32 bits.
constexpr float FULL_WEIGHT = 32767, FULL_VALUE = 65535 / TILE;  // NOLINT(bugprone-integer-division)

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

template <class Number>
class Prefill {
public:
    Prefill(Scratch& scratch, Tiles& tiles, const Mirror& mirror)
        : tiles(tiles),
          head(tiles.head),
          mirror(mirror),
          pitch(head.pitch),
          lanes(tiles.lanes),
          coded(IS_INTEGER<Number> ? head.coded_keys(scratch) : std::nullopt),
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
        rows.set(tiles.asked, given);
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
                    coded->read(tile.first, IN_ORDER.data() + first, count, notes.distances, packed.keys.from(first));
                }
            } else {
                tiles.read_keys(tile, notes, first, count, rows);
                packed.keys.from(first).set(count, rows);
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

template <class Number>
void attend_in(const Head& head, const Chunk& chunk, const Mirror& mirror, float* out) {
    Scratch scratch;
    Tiles tiles(scratch, head, chunk);
    const Prefill<Number> prefill(scratch, tiles, mirror);
    Team::share(tiles.splits, [&](int64_t split) { prefill.attend(split); });
    prefill.finish(tiles.join(scratch), out);
}

}  // namespace

Mirror::Mirror(Scratch& scratch, Head& head, int64_t end) {
    const int64_t size =
        head.has_short_products() ? Packed<int16_t>::floats(head.pitch) : Packed<float>::floats(head.pitch);
    for (const auto& [tier, slots] :
         {std::pair(PINNED, std::min(end, head.pins)), std::pair(RING, std::min(end, head.recent())),
          std::pair(BANK, head.bank_used(end))}) {
        const int64_t count = std::min(blocks_for(slots, TILE), MIRROR_BYTES / 4 / size);
        tiles[tier] = scratch.take(count * size);
        head.stamps[tier] = {scratch.filled(count * TILE, Stamps::STALE), count * TILE};
    }
}

void attend_many(const Head& head, const Chunk& chunk, const Mirror& mirror, float* out) {
    head.has_short_products() ? attend_in<int16_t>(head, chunk, mirror, out)
                              : attend_in<float>(head, chunk, mirror, out);
}

}  // namespace tkv
