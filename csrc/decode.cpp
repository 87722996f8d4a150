// Attention for a few queries. They would leave most lanes idle, so the lanes run along the width instead.
#include "tiles.h"

namespace tkv {
namespace {

// Calls `function(first, some)` for runs of queries that fit the registers together. `some` is a constant.
template <class Function>
TKV_INLINE void in_runs(int64_t queries, Function function) {
    for (int64_t first = 0; first < queries;) {
        const int64_t some = queries - first == 4 ? 2 : std::min<int64_t>(3, queries - first);
        some == 3   ? function(first, Constant<3>{})
        : some == 2 ? function(first, Constant<2>{})
                    : function(first, Constant<1>{});
        first += some;
    }
}

// The dot products of queries with up to a tile of keys. `key_at(slot, dimension, pitch)` gives a vector of a key.
// Each query gets a row of `out`, which is filled to a whole vector.
template <class Number, class Key>
__attribute__((noinline)) void find_dots(const Number* queries, int64_t asked, int64_t pitch, int64_t count, float* out,
                                         int64_t step, Key key_at) {
    in_runs(asked, [=](int64_t first, auto some) {
        constexpr int64_t QUERIES = some;
        Sums<Number> products[QUERIES][TILE];
        with_pitch(pitch, [=, &products, own = queries + first * pitch](auto size) {
            for (int64_t slot = 0; slot < count; ++slot) {
                Sums<Number> sums[QUERIES] = {};
                for (int64_t at = 0; at < size; at += LANES * PER_CELL<Number>) {
                    const auto key = Sums<Number>(key_at(slot, at, size));
#pragma GCC unroll 3
                    for (int64_t query = 0; query < QUERIES; ++query) {
                        const auto factor = load<Sums<Number>>(own + query * size + at);
                        sums[query] = add_products(sums[query], key, factor);
                    }
                }
                for (int64_t query = 0; query < QUERIES; ++query) products[query][slot] = sums[query];
            }
        });
        for (int64_t slot = count; slot % LANES != 0; ++slot) {
            for (auto& each : products) each[slot] = Sums<Number>{};
        }
        for (int64_t slot = 0; slot < count; slot += LANES) {
#pragma GCC unroll 3
            for (int64_t query = 0; query < QUERIES; ++query) {
                store(out + (first + query) * step + slot, to_floats(totals(products[query] + slot)));
            }
        }
    });
}

template <class Number>
auto rows_at(const Number* rows) {
    return [rows](int64_t slot, int64_t at, auto pitch) { return load<Sums<Number>>(rows + slot * pitch + at); };
}

// The logits of a bank of 8-bit keys, in integers.
//
// Past the trained length most slots of a large bank are held at the age cap. They need no rotation: the queries are
// rotated to meet them, and are multiplied with their codes as stored.
class CodedLogits {
public:
    CodedLogits(Scratch& scratch, const Tiles& tiles, const CodedKeys& keys)
        : head(tiles.head),
          keys(keys),
          asked(tiles.asked),
          queries(Rows<int16_t>::in(scratch, asked, head.pitch)),
          capped_queries(Rows<int16_t>::in(scratch, asked, head.pitch)),
          of_centre(scratch.take(asked)),
          of_middle(scratch.take(asked)) {
        queries.set(asked, tiles.chunk.queries);
        const int64_t closed = tiles.chunk.position - tiles.chunk.position % head.block, pitch = head.pitch;
        if (closed < head.first_cap) return;
        const int64_t age = head.age_cap + (closed - head.first_cap) % head.cap_period;
        capped_distance =
            head.distance_of(static_cast<float>(age), head.block - 1) + static_cast<int32_t>(tiles.chunk.lead);
        float* rows = scratch.take(asked * pitch);
        std::copy_n(tiles.chunk.queries, asked * pitch, rows);
        head.rotation.back(rows, asked, pitch, scratch.filled(asked, capped_distance), -1);
        for (int64_t query = 0; query < asked; ++query) {
            float* row = rows + query * pitch;
            of_centre[query] = dot(row, head.banked[KEYS].centre, pitch);
            for (int64_t at = 0; at < pitch; ++at) row[at] *= head.banked[KEYS].spread[at];
            capped_queries.from(query).set(1, row);
            const int16_t* rounded = capped_queries.from(query).numbers;
            of_middle[query] =
                top_code(TKV_INT8) / 2 * static_cast<float>(std::accumulate(rounded, rounded + pitch, 0));
        }
    }

    // Fills a row of `logits` for each query. `rows` and `listed` have room for a tile's keys and logits.
    void find(const Tile& tile, const Notes& notes, const Rows<int16_t>& rows, float* listed, float* logits,
              int64_t step) const {
        int32_t young[TILE];
        const int64_t young_count = capped_distance < 0 ? tile.count : list_young(notes, tile.count, young);
        if (young_count > tile.count / 2)
            return find_rotated(tile, notes, IN_ORDER.data(), tile.count, rows, logits, step);
        find_capped(tile, rows.scales, logits, step);
        find_rotated(tile, notes, young, young_count, rows, listed, TILE);
        for (int64_t query = 0; query < asked; ++query) {
            // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): `list_young` has set so many
            for (int64_t at = 0; at < young_count; ++at) logits[query * step + young[at]] = listed[query * TILE + at];
        }
    }

private:
    int64_t list_young(const Notes& notes, int64_t count, int32_t* slots) const {
        int64_t found = 0;
        for (int32_t slot = 0, capped = capped_distance; slot < count; ++slot) {
            slots[found] = slot;
            found += notes.distances[slot] != capped ? 1 : 0;
        }
        return found;
    }

    // As if every slot of the tile were at the cap.
    void find_capped(const Tile& tile, float* scales, float* logits, int64_t step) const {
        const Vectors stored = head.banked[KEYS].from(tile.first);
        stored.read_scales(tile.count, scales);
        find_dots(capped_queries.numbers, asked, head.pitch, tile.count, logits, step,
                  [codes = stored.data + SCALE_BYTES](int64_t slot, int64_t at, auto width) {
                      const uint8_t* some = codes + slot * (SCALE_BYTES + width) + at;
                      if (at % 64 == 0) prefetch_past(some);
                      return load_short_bytes(some);
                  });
        for (int64_t query = 0; query < asked; ++query) {
            float* out = logits + query * step;
            const float middle = of_middle[query], scale = capped_queries.scales[query], centre = of_centre[query];
            for (int64_t at = 0; at < tile.count; at += LANES) {
                store(out + at, (load(out + at) - middle) * load(scales + at) * scale + centre);
            }
        }
    }

    void find_rotated(const Tile& tile, const Notes& notes, const int32_t* slots, int64_t count,
                      const Rows<int16_t>& rows, float* logits, int64_t step) const {
        if (count == 0) return;
        keys.read(tile.first, slots, count, notes.distances, rows);
        find_dots(queries.numbers, asked, head.pitch, count, logits, step, rows_at(rows.numbers));
        for (int64_t query = 0; query < asked; ++query) {
            float *out = logits + query * step, scale = queries.scales[query];
            for (int64_t at = 0; at < count; at += LANES)
                store(out + at, load(out + at) * load(rows.scales + at) * scale);
        }
    }

    const Head& head;
    CodedKeys keys;
    int64_t asked;
    Rows<int16_t> queries, capped_queries;  // the second are rotated to the cap, and take in the keys' spread
    float *of_centre, *of_middle;           // their products with the keys' centre, and with the middle code
    int32_t capped_distance = -1;
};

// A tile's values, weighted for a few queries and added to their sums, straight from storage. Codes are summed bare:
// the weights take in their scales, and their ranges are applied afterwards.
struct ValueTile {
    Vectors values;
    int64_t count;
    const float* weights;  // [queries, step], with zeros after the last slot
    int64_t step;
    float* sums;    // [queries, width]
    float* scaled;  // [queries]: the totals of the weights as they were used

    template <int FORMAT, int QUERIES>
    void add() const {
        float own[QUERIES][TILE];
        scale_weights<QUERIES>(own);
        for (int64_t query = 0; query < QUERIES; ++query) {
            Floats mass{};
            for (int64_t at = 0; at < TILE; at += LANES) mass += load(own[query] + at);
            scaled[query] += total(mass);
        }
        const int64_t half = values.width / 2;
        int64_t at = 0;
        for (; at + SHORT_LANES <= half; at += SHORT_LANES) add_floats<FORMAT, QUERIES, 2>(own, at, half);
        if (at < half) add_floats<FORMAT, QUERIES, 1>(own, at, half);
    }

    // For 4-bit codes. Weights are rounded to bytes, by a 500th of the tile's largest, where a code is rounded by a
    // 30th of its vector's. Within each SHORT_LANES of the sums, the even dimensions come first.
    template <int QUERIES>
    void add_in_bytes() const {
        constexpr float FULL_TOTAL = 65535.0F / 15 - TILE;  // of the rounded weights, for which no sum can overflow
        float own[QUERIES][TILE], units[QUERIES];
        uint32_t pairs[QUERIES][TILE];  // at each even slot, its weight and the next's, twice
        scale_weights<QUERIES>(own);
        for (int64_t query = 0; query < QUERIES; ++query) {
            Floats top{}, mass{}, rounded_mass{};
            for (int64_t at = 0; at < TILE; at += LANES) {
                top = greater(top, load(own[query] + at));
                mass += load(own[query] + at);
            }
            units[query] = greater(greatest(top) / 255, total(mass) / FULL_TOTAL) + 1e-30F;
            for (int64_t at = 0; at < TILE; at += LANES) {
                const Floats rounded = load(own[query] + at) * (1 / units[query]) + ROUNDER;
                const Bits bytes = Bits(rounded) & 255, pair = bytes | shuffle<Exchange<1, 0>>(bytes, bytes) << 8;
                store(pairs[query] + at, pair | pair << 16);
                rounded_mass += rounded - ROUNDER;
            }
            scaled[query] += total(rounded_mass) * units[query];
        }
        const int64_t half = values.width / 2, stride = values.stride;
        for (int64_t at = 0; at < half; at += SHORT_LANES) {
            Words lows[QUERIES] = {}, highs[QUERIES] = {};
            const auto add_pair = [&](int64_t slot, const uint8_t* even, const uint8_t* odd) {
                prefetch_past(even + 3 * at, 1, 2048);
                const Words both = load_short_bytes(even) | load_short_bytes(odd) << 8;
#pragma GCC unroll 4
                for (int64_t query = 0; query < QUERIES; ++query) {
                    const auto weight = Words(fill_ints(load<int32_t>(pairs[query] + slot)));
                    lows[query] += byte_dots(weight, both & 0x0F0F);
                    highs[query] += byte_dots(weight, both >> 4 & 0x0F0F);
                }
            };
            const uint8_t* codes = values.data + SCALE_BYTES + at;
            int64_t slot = 0;
            for (; slot + 1 < count; slot += 2) add_pair(slot, codes + slot * stride, codes + (slot + 1) * stride);
            if (slot < count) add_pair(slot, codes + slot * stride, codes + slot * stride);
#pragma GCC unroll 4
            for (int64_t query = 0; query < QUERIES; ++query) {
                const auto add_to = [&](float* sum, Words added) {
                    store(sum, load(sum) + to_floats(Ints(added) & 0xFFFF) * units[query]);
                    store(sum + LANES, load(sum + LANES) + to_floats(Ints(Bits(added) >> 16)) * units[query]);
                };
                add_to(sums + query * 2 * half + at, lows[query]);
                add_to(sums + query * 2 * half + half + at, highs[query]);
            }
        }
    }

private:
    template <int QUERIES>
    TKV_INLINE void scale_weights(float (*own)[TILE]) const {
        float scales[TILE];
        std::fill_n(scales, TILE, 1.0F);
        if (is_coded(values.format)) values.read_scales(count, scales);
        for (int64_t query = 0; query < QUERIES; ++query) {
            for (int64_t at = 0; at < TILE; at += LANES) {
                store(own[query] + at, load(weights + query * step + at) * load(scales + at));
            }
        }
    }

    template <int FORMAT, int QUERIES, int VECTORS>
    TKV_INLINE void add_floats(const float (*own)[TILE], int64_t at, int64_t half) const {
        Floats lows[QUERIES][VECTORS] = {}, highs[QUERIES][VECTORS] = {};
        for (int64_t slot = 0; slot < count; ++slot) {
            prefetch_past(values.at(slot) + 4 * at, 1, TILE * values.stride);
#pragma GCC unroll 2
            for (int64_t j = 0; j < VECTORS; ++j) {
                const auto [low, high] = load_halves<FORMAT>(values.at(slot), at + j * LANES, half);
#pragma GCC unroll 3
                for (int64_t query = 0; query < QUERIES; ++query) {
                    lows[query][j] += own[query][slot] * low;
                    highs[query][j] += own[query][slot] * high;
                }
            }
        }
#pragma GCC unroll 3
        for (int64_t query = 0; query < QUERIES; ++query) {
#pragma GCC unroll 2
            for (int64_t j = 0; j < VECTORS; ++j) {
                float* sum = sums + query * 2 * half + at + j * LANES;
                store(sum, load(sum) + lows[query][j]);
                store(sum + half, load(sum + half) + highs[query][j]);
            }
        }
    }
};

class Decode {
public:
    Decode(Scratch& scratch, const Tiles& tiles)
        : tiles(tiles),
          head(tiles.head),
          pitch(head.pitch),
          asked(tiles.asked),
          columns(tiles.count * TILE),
          weights(scratch.take(asked * columns)),
          sums(scratch.filled(tiles.splits * asked * pitch)) {
        if (const auto keys = head.coded_keys(scratch)) coded.emplace(scratch, tiles, *keys);
    }

    void attend(int64_t split) const {
        Scratch scratch;
        const int64_t first = split * tiles.split_tiles, end = tiles.end_of(split);
        float *keys = scratch.take(TILE * pitch), *listed = scratch.take(asked * TILE);
        const Rows<int16_t> short_keys{reinterpret_cast<int16_t*>(keys), scratch.filled(TILE), nullptr, pitch};
        for (int64_t index = first; index < end; ++index) {
            find_logits(index, keys, short_keys, listed);
        }
        for (int64_t query = 0; query < asked; ++query) {
            float* row = weights + query * columns;
            Floats top = fill(FREE), mass{};
            for (int64_t at = first * TILE; at < end * TILE; at += LANES) top = greater(load(row + at), top);
            const float highest = tiles.tops[split * tiles.lanes + query] = greatest(top);
            for (int64_t at = first * TILE; at < end * TILE; at += LANES) {
                const Floats weight =
                    head.is_narrow() ? exp2<true>(load(row + at) - highest) : exp2(load(row + at) - highest);
                store(row + at, weight);
                mass += weight;
            }
            tiles.masses[split * tiles.lanes + query] = total(mass);
        }
        const int64_t bank = std::clamp(tiles.first_of_bank, first, end);
        add_values(first, bank, sums + split * asked * pitch);
        add_values(bank, end, sums + split * asked * pitch);
    }

    void finish(const float* shares, float* out) const {
        std::fill_n(out, asked * pitch, 0.0F);
        for (int64_t split = 0; split < tiles.splits; ++split) {
            for (int64_t query = 0; query < asked; ++query) {
                const float share = shares[split * tiles.lanes + query],
                            *partial = sums + (split * asked + query) * pitch;
                float* row = out + query * pitch;
                for (int64_t at = 0; at < pitch; at += LANES)
                    store(row + at, load(row + at) + share * load(partial + at));
            }
        }
        for (int64_t index = 0; index < tiles.count && head.stats[ATTENTION] != nullptr; ++index) {
            const Tile tile = tiles.tile(index);
            float* __restrict received = tiles.received(tile);
            for (int64_t query = 0; query < asked && received != nullptr; ++query) {
                const float share = shares[index / tiles.split_tiles * tiles.lanes + query] * tiles.query_weight();
                const float* __restrict row = weights + query * columns + index * TILE;
                for (int64_t slot = 0; slot < tile.count; ++slot) received[slot] += share * row[slot];
            }
        }
    }

private:
    __attribute__((noinline)) void find_logits(int64_t index, float* keys, const Rows<int16_t>& short_keys,
                                               float* listed) const {
        const Tile tile = tiles.tile(index);
        float* logits = weights + index * TILE;
        Notes notes;
        tiles.describe(tile, notes);
        if (coded && tile.tier == BANK) {
            coded->find(tile, notes, short_keys, listed, logits, columns);
        } else {
            const float* queries = tile.tier == PINNED ? tiles.chunk.pin_queries : tiles.chunk.queries;
            tiles.read_keys(tile, notes, 0, tile.count, keys);
            find_dots(queries, asked, pitch, tile.count, logits, columns, rows_at(keys));
        }
        for (int64_t query = 0; query < asked; ++query) {
            float* row = logits + query * columns;
            const bool is_plain = !notes.hides && tiles.chunk.softcap == 0;
            for (int64_t at = 0; at < tile.count && is_plain; at += LANES) {
                store(row + at, load(row + at) * LOG2_E + load(notes.bias + at));
            }
            for (int64_t at = 0; at < tile.count && !is_plain; at += LANES) {
                const int64_t token = query / head.group;
                Floats logit = tiles.capped(load(row + at) * LOG2_E) + load(notes.bias + at);
                if (notes.hides)
                    logit = if_visible(logit, load(notes.age + at) + static_cast<float>(token), load(notes.reach + at));
                store(row + at, logit);
            }
            std::fill(row + tile.count, row + TILE, 2 * FREE);
        }
    }

    // Of some tiles that share a format.
    void add_values(int64_t first, int64_t end, float* out) const {
        if (first == end) return;
        Scratch scratch;
        const Vectors kind = tiles.stored(tiles.tile(first), VALUES);
        const bool in_bytes =
            HAS_FAST_DOTS && head.is_narrow() && kind.format == TKV_INT4 && pitch / 2 % SHORT_LANES == 0;
        float *bare = scratch.filled(asked * pitch), *scaled = scratch.filled(asked);
        for (int64_t index = first; index < end; ++index) {
            const Tile tile = tiles.tile(index);
            in_runs(asked, [&](int64_t query, auto some) {
                constexpr int QUERIES = some;
                const ValueTile values{
                    tiles.stored(tile, VALUES), tile.count,    weights + query * columns + index * TILE, columns,
                    bare + query * pitch,       scaled + query};
                if (in_bytes) return values.add_in_bytes<QUERIES>();
                with_format(kind.format, [&](auto format) { values.add<decltype(format)::value, QUERIES>(); });
            });
        }
        for (int64_t query = 0; query < asked; ++query) {
            const float mass =
                is_coded(kind.format) ? sum_of(weights + query * columns + first * TILE, (end - first) * TILE) : 0;
            const float middle = top_code(kind.format) / 2 * scaled[query];
            for (int64_t at = 0; at < pitch; at += SHORT_LANES) {
                const Floats one = load(bare + query * pitch + at), other = load(bare + query * pitch + at + LANES);
                const auto add_to = [&](int64_t start, Floats sum) {
                    if (is_coded(kind.format))
                        sum = load(kind.centre + start) * mass + load(kind.spread + start) * (sum - middle);
                    store(out + query * pitch + start, load(out + query * pitch + start) + sum);
                };
                add_to(at, in_bytes ? shuffle<Interleave<0>>(one, other) : one);
                add_to(at + LANES, in_bytes ? shuffle<Interleave<1>>(one, other) : other);
            }
        }
    }

    const Tiles& tiles;
    const Head& head;
    int64_t pitch, asked, columns;
    float* weights;  // [queries, columns], relative to their split's top
    float* sums;     // [splits, queries, pitch]
    std::optional<CodedLogits> coded;
};

}  // namespace

void attend_few(const Head& head, const Chunk& chunk, float* out) {
    Scratch scratch;
    Tiles tiles(scratch, head, chunk);
    const Decode decode(scratch, tiles);
    Team::share(tiles.splits, [&](int64_t split) { decode.attend(split); });
    decode.finish(tiles.join(scratch), out);
}

}  // namespace tkv
