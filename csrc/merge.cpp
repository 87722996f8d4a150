#include "merge.h"

#include <limits>
#include <numeric>

namespace tkv {
namespace {

// The Python reference has these too.
constexpr float COUNT_WEIGHT = 0.3F, PROBE_SHRINK = 0.2F, VALUE_FLOOR = 1e-3F;
constexpr float TIE_BREAK = 1e-6F, LEAST_ATTENTION = 1e-12F, POOL_GAIN = 0.5F;
constexpr int64_t CANDIDATES = 4;  // for each token of a block

constexpr float INFINITE = std::numeric_limits<float>::infinity();
constexpr int64_t PART = 8 * TILE;  // the slots that one thread compares at a time

// The indices of the `wanted` smallest values, in rising order and with ties by index. NaN is harmless.
int32_t* smallest(Scratch& scratch, const float* values, int64_t count, int64_t wanted) {
    // A key is a value's bits, made to order as integers, and then its index.
    auto* keys = scratch.take<int64_t>(2 * wanted);
    int64_t found = 0, limit = INT64_MAX;
    for (int64_t index = 0; index < count; ++index) {
        const auto bits = std::bit_cast<int32_t>(values[index] + 0.0F);
        const int64_t key = int64_t{bits < 0 ? bits ^ INT32_MAX : bits} * (int64_t{1} << 32) + index;
        if (key >= limit) continue;
        keys[found++] = key;
        if (found == 2 * wanted) {
            std::nth_element(keys, keys + wanted - 1, keys + found);
            found = wanted;
            limit = keys[wanted - 1];
        }
    }
    std::sort(keys, keys + found);
    auto* indices = scratch.take<int32_t>(wanted);
    for (int64_t at = 0; at < wanted; ++at) indices[at] = static_cast<int32_t>(keys[at] & INT32_MAX);
    return indices;
}

}  // namespace

// What it costs to merge each of some candidates into each slot. The candidates lie across the lanes, and the slots
// pass by a tile at a time, so that a large bank is never widened whole.
template <class Number>
class Slots::Costs {
public:
    Costs(Scratch& scratch, const Slots& slots, const float* weights, const int32_t* candidates, int64_t wanted)
        : slots(slots),
          weights(weights),
          candidates(candidates),
          wanted(wanted),
          pitch(slots.head.pitch),
          lanes(round_up(wanted, LANES)),
          parts(blocks_for(slots.count, PART)),
          centre(scratch.filled(pitch)),
          stretch(scratch.filled(pitch)),
          light(scratch.filled(lanes)),
          places(scratch.filled<int32_t>(slots.count, -1)),
          all_value_gaps(scratch.take(slots.count * lanes)),
          among(scratch.take(wanted * lanes)),
          cheapest(scratch.filled(parts * lanes, INFINITE)),
          least(scratch.filled(parts * lanes, INFINITE)),
          nearest(scratch.filled<int32_t>(parts * lanes, -1)) {
        lay_out_candidates(scratch);
        float* squares = scratch.filled(parts);
        Team::share(parts, [&](int64_t part) { squares[part] = compare_values(part); });
        floor = VALUE_FLOOR * sum_of(squares, parts) / static_cast<float>(slots.count);
        Team::share(parts, [this](int64_t part) { compare_keys(part); });
    }

    // Fills in the candidates that are cheapest to lose, and the survivor that each joins.
    void choose(Scratch& scratch, Merges merges) const {
        const int64_t surplus = merges.count;
        int32_t *sources = merges.sources, *targets = merges.targets;
        for (int64_t at = lanes; at < parts * lanes; ++at) {
            cheapest[at % lanes] = lesser(cheapest[at], cheapest[at % lanes]);
        }
        const int32_t* chosen = smallest(scratch, cheapest, wanted, surplus);
        auto* is_gone = scratch.filled<bool>(slots.count);
        for (int64_t each = 0; each < surplus; ++each) is_gone[sources[each] = candidates[chosen[each]]] = true;
        const auto first_survivor = static_cast<int32_t>(std::find(is_gone, is_gone + slots.count, false) - is_gone);
        for (int64_t each = 0; each < surplus; ++each) {
            std::pair best(INFINITE, first_survivor);
            const auto consider = [&](float cost, int32_t slot) {
                if (slot >= 0 && !is_gone[slot] && !std::isnan(cost)) best = std::min(best, std::pair(cost, slot));
            };
            for (int64_t at = chosen[each]; at < parts * lanes; at += lanes) consider(least[at], nearest[at]);
            for (int64_t other = 0; other < wanted; ++other)
                consider(among[other * lanes + chosen[each]], candidates[other]);
            targets[each] = best.second;
        }
    }

private:
    void lay_out_candidates(Scratch& scratch) {
        const int64_t width = slots.head.width;
        const float* mean_squares = slots.head.probe_rows + width;
        const float overall = sum_of(mean_squares, width) / static_cast<float>(width);
        for (int64_t at = 0; at < width; ++at) {
            stretch[at] = std::sqrt((1 - PROBE_SHRINK) * mean_squares[at] + PROBE_SHRINK * overall);
        }
        float* rows = scratch.take(wanted * pitch);
        for (const Part part : {KEYS, VALUES}) {
            for (int64_t each = 0; each < wanted; ++each) slots.read(part, candidates[each], 1, rows + each * pitch);
            if (part == KEYS) {
                // No distance depends on the centre. It keeps the keys' large constant parts from costing digits.
                const float share = 1 / static_cast<float>(wanted);
                for (int64_t each = 0; each < wanted; ++each) {
                    for (int64_t at = 0; at < pitch; ++at) centre[at] += rows[each * pitch + at] * share;
                }
                as_probes_see(rows, wanted);
            }
            theirs[part] = Rows<Number>::in(scratch, wanted, pitch);
            theirs[part].set(wanted, rows);
            across[part] = theirs[part].across(scratch, wanted, lanes);
        }
        for (int32_t each = 0; each < wanted; ++each) {
            light[each] = weights[candidates[each]];
            places[candidates[each]] = each;
        }
    }

    void as_probes_see(float* keys, int64_t count) const {
        with_pitch(pitch, [=, middle = centre, factor = stretch](auto step) {
            for (float* key = keys; key < keys + count * step; key += step) {
                for (int64_t at = 0; at < step; at += LANES) {
                    tkv::store(key + at, (load(key + at) - load(middle + at)) * load(factor + at));
                }
            }
        });
    }

    // Fills `gaps` [some, lanes] with the squared distances from some slots' keys or values to the candidates'.
    void find_gaps(Part part, int64_t first, int64_t some, float* rows, const Rows<Number>& mine, float* gaps) const {
        slots.read(part, first, some, rows);
        if (part == KEYS) as_probes_see(rows, some);
        mine.set(some, rows);
        const int64_t step = lanes;
        dots(mine, some, across[part], step)
            .each([=, their = theirs[part]](int64_t slot, int64_t lane, Floats product) {
                const Floats both = load(their.squares + lane) + mine.squares[slot];
                const Floats gap = both - product * load(their.scales + lane) * (2 * mine.scales[slot]);
                tkv::store(gaps + slot * step + lane, greater(Floats{}, gap));
            });
    }

    // Returns the total of the values' squared lengths.
    float compare_values(int64_t part) const {
        Scratch scratch;
        float *rows = scratch.take(TILE * pitch), squares = 0;
        const auto mine = Rows<Number>::in(scratch, TILE, pitch);
        for (int64_t first = part * PART; first < std::min(slots.count, (part + 1) * PART); first += TILE) {
            const int64_t some = std::min(TILE, slots.count - first);
            find_gaps(VALUES, first, some, rows, mine, all_value_gaps + first * lanes);
            squares += sum_of(mine.squares, some);
        }
        return squares;
    }

    void compare_keys(int64_t part) const {
        Scratch scratch;
        float *rows = scratch.take(TILE * pitch), *key_gaps = scratch.take(TILE * lanes);
        const auto mine = Rows<Number>::in(scratch, TILE, pitch);
        for (int64_t first = part * PART; first < std::min(slots.count, (part + 1) * PART); first += TILE) {
            const int64_t some = std::min(TILE, slots.count - first), step = lanes;
            const float* value_gaps = all_value_gaps + first * step;
            find_gaps(KEYS, first, some, rows, mine, key_gaps);
            for (int64_t lane = 0; lane < step; lane += LANES) {
                const int64_t at = part * step + lane;
                const Floats own = load(light + lane), least_gap = fill(floor);
                Floats into_heavier = load(cheapest + at), lowest = load(least + at);
                Ints target = load<Ints>(nearest + at);
                for (int64_t slot = 0; slot < some; ++slot) {
                    const float weight = weights[first + slot];
                    const Floats gap =
                        load(key_gaps + slot * step + lane) * (load(value_gaps + slot * step + lane) + least_gap);
                    const Floats cost = gap * (own * weight / (own + weight));
                    into_heavier = own < weight ? lesser(cost, into_heavier) : into_heavier;
                    // Which candidates survive is not known yet, so their costs are kept apart.
                    if (const int64_t place = places[first + slot]; place >= 0) {
                        tkv::store(among + place * step + lane, cost);
                    } else {
                        target = cost < lowest ? fill_ints(static_cast<int32_t>(first + slot)) : target;
                        lowest = lesser(cost, lowest);
                    }
                }
                tkv::store(cheapest + at, into_heavier);
                tkv::store(least + at, lowest);
                tkv::store(nearest + at, target);
            }
        }
    }

    const Slots& slots;
    const float* weights;
    const int32_t* candidates;
    int64_t wanted, pitch, lanes, parts;
    float *centre, *stretch;  // of keys, as recent queries see them
    float* light;             // the candidates' weights
    int32_t* places;          // each slot's place among the candidates, or -1
    float* all_value_gaps;    // [slots, lanes]
    float* among;             // [candidates, lanes]: the costs of merging into a candidate
    // [parts, lanes]: the lowest cost of merging into a heavier slot; and into any but a candidate, with that slot.
    float *cheapest, *least;
    int32_t* nearest;
    float floor = 0;  // without it, repeated tokens would tie at zero in the first layer, and rounding would choose
    std::array<Rows<Number>, 2> theirs{};
    std::array<const Number*, 2> across{};
};

Slots::Slots(Scratch& scratch, const Head& head, int64_t count, int64_t most_held)
    : count(count), head(head), held(scratch.filled<float*>(count)), spare(scratch.take(most_held * 2 * head.pitch)) {
    for (float*& stat : stats) stat = scratch.filled(count);
}

void Slots::hold(int64_t slot, const std::array<Vectors, 2>& source, int64_t index) {
    held[slot] = std::exchange(spare, spare + 2 * head.pitch);
    for (const Part part : {KEYS, VALUES}) source[part].read(index, 1, held[slot] + part * head.pitch);
    if (is_rotated) rotate(slot, 1);
}

float* Slots::held_row(int64_t slot) {
    if (held[slot] == nullptr) hold(slot, head.banked, slot);
    return held[slot];
}

void Slots::rotate(int64_t slot, float direction) const {
    const int32_t distance = head.distance_of(stats[AGE][slot], head.block - 1);
    head.rotation.back(held[slot], 1, head.pitch, &distance, direction);
}

// `some` is at most TILE.
void Slots::read(Part part, int64_t first, int64_t some, float* rows) const {
    for (int64_t slot = first, end = first; slot < first + some; slot = end) {
        float* out = rows + (slot - first) * head.pitch;
        end = std::find_if(held + slot, held + first + some, [](const float* row) { return row != nullptr; }) - held;
        if (end == slot) {
            std::copy_n(held[end++] + part * head.pitch, head.pitch, out);
            continue;
        }
        head.banked[part].read(slot, end - slot, out);
        if (part == KEYS && is_rotated) {
            int32_t distances[TILE];
            head.find_distances(stats[AGE] + slot, end - slot, head.block - 1, 0, distances);
            head.rotation.back(out, end - slot, head.pitch, distances);
        }
    }
}

void Slots::shrink(int64_t capacity) {
    if (count <= capacity) return;
    is_rotated = head.merges != 0 && head.reindex != 0;
    for (int64_t slot = 0; slot < count && is_rotated; ++slot) {
        if (held[slot] != nullptr) rotate(slot, 1);
    }
    while (count > capacity) make_room(std::min(count - capacity, std::max(head.block, count / 4)));
    for (int64_t slot = 0; slot < count && is_rotated; ++slot) {
        if (held[slot] == nullptr) continue;
        stats[AGE][slot] = std::floor(stats[AGE][slot] + AGE_ROUNDING);
        rotate(slot, -1);
    }
    is_rotated = false;
}

float* Slots::weigh(Scratch& scratch) const {
    float* weights = scratch.take(count);
    const float of_attention = 1 / (sum_of(stats[ATTENTION], count) + LEAST_ATTENTION * static_cast<float>(count));
    const float of_count = COUNT_WEIGHT / sum_of(stats[COUNT], count);
    const float *attention = stats[ATTENTION], *tokens = stats[COUNT];
    for (int32_t slot = 0, end = static_cast<int32_t>(count); slot < end; ++slot) {
        const float weight = (attention[slot] + LEAST_ATTENTION) * of_attention + tokens[slot] * of_count;
        weights[slot] = weight * (1 + TIE_BREAK * static_cast<float>(slot));
    }
    return weights;
}

float* Slots::rank_by_score(Scratch& scratch) const {
    float* ranks = scratch.take(count);
    const float *age = stats[AGE], *bias = stats[BIAS], *scores = stats[SCORE];
    const auto protected_age = static_cast<float>(head.protected_age);
    for (int64_t slot = 0; slot < count; ++slot) {
        const float score = scores[slot], rank = age[slot] < protected_age ? INFINITE : score;
        ranks[slot] = bias[slot] > FREE / 2 ? rank : -INFINITE;
    }
    return ranks;
}

void Slots::choose_merges(const float* weights, const int32_t* candidates, int64_t wanted, Merges merges) const {
    Scratch scratch;
    if (head.has_short_products()) {
        Costs<int16_t>(scratch, *this, weights, candidates, wanted).choose(scratch, merges);
    } else {
        Costs<float>(scratch, *this, weights, candidates, wanted).choose(scratch, merges);
    }
}

// The lowest ranks leave, and each joins the most similar of the few that rank next. No other slot is touched.
void Slots::choose_pools(const float* ranks, Merges merges) const {
    Scratch scratch;
    Slots few(scratch, head, std::min(count, merges.count + head.pools), 0);
    const int32_t* lowest = smallest(scratch, ranks, count, few.count);
    for (int64_t at = 0; at < few.count; ++at) {
        few.held[at] = scratch.take(2 * head.pitch);
        for (const Part part : {KEYS, VALUES}) read(part, lowest[at], 1, few.held[at] + part * head.pitch);
    }
    auto* leaving = scratch.take<int32_t>(merges.count);
    std::iota(leaving, leaving + merges.count, 0);
    few.choose_merges(scratch.filled(few.count, 1.0F), leaving, merges.count, merges);
    for (int64_t each = 0; each < merges.count; ++each) {
        merges.sources[each] = lowest[merges.sources[each]];
        merges.targets[each] = lowest[merges.targets[each]];
    }
}

void Slots::make_room(int64_t surplus) {
    Scratch scratch;
    const bool is_scored = head.stats[SCORE] != nullptr;
    const float* ranks = is_scored ? rank_by_score(scratch) : stats[ATTENTION];
    int32_t *sources = scratch.take<int32_t>(surplus), *targets = scratch.take<int32_t>(surplus);
    const Merges merges{surplus, sources, targets};
    if (head.merges == 0) {
        sources = smallest(scratch, ranks, count, surplus);
    } else if (head.pools > 0) {
        choose_pools(ranks, merges);
    } else {
        // Without scores, the slots that leave are those of many light ones that are cheapest to lose.
        const float* weights = weigh(scratch);
        const int64_t wanted =
            is_scored ? surplus : std::min(count - 1, std::max(CANDIDATES * head.block, 2 * surplus));
        choose_merges(weights, smallest(scratch, is_scored ? ranks : weights, count, wanted), wanted, merges);
    }
    for (int64_t each = 0; each < surplus && head.merges != 0; ++each) {
        const bool is_first = std::find(targets, targets + each, targets[each]) == targets + each;
        if (is_first) pool(targets[each], merges);
    }
    head.event_counts[head.merges != 0 ? MERGES : DEATHS] += surplus;

    // Survivors beyond the new count move into the holes, in order.
    std::sort(sources, sources + surplus);
    count -= surplus;
    int64_t mover = count;
    for (const int32_t* hole = sources; hole < sources + surplus && *hole < count; ++hole, ++mover) {
        while (std::binary_search(sources, sources + surplus, mover)) ++mover;
        held[*hole] = held_row(mover);
        for (float* stat : stats) stat[*hole] = stat[mover];
    }
}

// Merges into `target` its sources one at a time, which gives the same result as all at once.
void Slots::pool(int64_t target, Merges merges) {
    Scratch scratch;
    float* query = scratch.filled(head.pitch);
    std::copy_n(head.probe_rows, head.width, query);
    const auto pull_of = [&](int64_t slot) {
        return double{dot(query, held_row(slot), head.pitch) + stats[BIAS][slot]};
    };
    double pull = pull_of(target), entropy = 0;
    for (int64_t each = 0; each < merges.count; ++each) {
        if (merges.targets[each] != target) continue;
        const int64_t source = merges.sources[each];
        const double other = pull_of(source), top = std::max(pull, other);
        const double kept = std::exp(pull - top), added = std::exp(other - top);
        pull = top + std::log(kept + added);
        const auto old = static_cast<float>(kept / (kept + added)), fresh = static_cast<float>(added / (kept + added));
        entropy = old * entropy - old * std::log(old + 1e-30) - fresh * std::log(fresh + 1e-30);
        float* row = held[target];
        for (int64_t at = 0; at < 2 * head.pitch; ++at) row[at] = old * row[at] + fresh * held[source][at];
        for (const Stat stat : {BIAS, AGE})
            stats[stat][target] = old * stats[stat][target] + fresh * stats[stat][source];
        for (const Stat stat : {ATTENTION, COUNT}) stats[stat][target] += stats[stat][source];
        if (stats[BIAS][source] > FREE / 2) stats[SCORE][target] = std::max(stats[SCORE][target], stats[SCORE][source]);
    }
    stats[BIAS][target] += static_cast<float>(entropy) * (head.pools > 0 ? POOL_GAIN : 1);
}

// Rounding a key shifts its logit by much the same for every query. The bias takes back the mean query's shift.
void Slots::offset_rounding(int64_t slot, int64_t stored_at) const {
    Scratch scratch;
    float* rounded = scratch.take(head.pitch);
    head.banked[KEYS].read(stored_at, 1, rounded);
    float lost = 0;
    for (int64_t at = 0; at < head.width; ++at) lost += head.probe_rows[at] * (held[slot][at] - rounded[at]);
    stats[BIAS][slot] += lost;
}

void Slots::store(int64_t first) const {
    const bool is_coarse = head.merges != 0 && head.banked[KEYS].format == TKV_INT4;
    for (int64_t slot = 0; slot < count; ++slot) {
        if (held[slot] == nullptr) continue;
        head.save_slots(first + slot, 1);
        for (const Part part : {KEYS, VALUES}) head.banked[part].write(first + slot, held[slot] + part * head.pitch);
        if (is_coarse) offset_rounding(slot, first + slot);
        head.stamps[BANK].expire(first + slot);
    }
    for (int stat = 0; stat < STATS; ++stat) {
        if (head.stats[stat] != nullptr) std::copy_n(stats[stat], count, head.stats[stat] + first);
    }
}

}  // namespace tkv
