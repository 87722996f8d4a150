#include "rotation.h"

#include <map>
#include <mutex>
#include <tuple>

namespace tkv {
namespace {

constexpr float ONE = 32767;  // the largest fraction of 32,768

int16_t to_short(float value) { return static_cast<int16_t>(std::bit_cast<uint32_t>(value + ROUNDER)); }

}  // namespace

std::shared_ptr<const Rotation> Rotation::shared(std::vector<double> frequencies, bool interleaved, int64_t farthest) {
    static std::mutex turn;
    static std::map<std::tuple<std::vector<double>, bool, int64_t>, std::weak_ptr<const Rotation>> made;
    const std::lock_guard lock(turn);
    auto& known = made[{frequencies, interleaved, farthest}];
    auto rotation = known.lock();
    if (!rotation) known = rotation = std::make_shared<Rotation>(std::move(frequencies), interleaved, farthest);
    return rotation;
}

Rotation::Rotation(std::vector<double> given, bool interleaved, int64_t farthest)
    : frequencies(std::move(given)), pairs(std::ssize(frequencies)), interleaved(interleaved) {
    for (int64_t row = 0; row <= FINE + farthest / FINE; ++row) {
        const auto distance = static_cast<double>(row < FINE ? row : (row - FINE) * FINE);
        for (const double frequency : frequencies) table.push_back(static_cast<float>(std::cos(distance * frequency)));
        for (const double frequency : frequencies) table.push_back(static_cast<float>(-std::sin(distance * frequency)));
    }
    // Just short of ONE, so that the product of two rotations stays in range however it rounds.
    for (const float number : table) short_table.push_back(to_short(number * (ONE - 1)));
}

void Rotation::to_position(float* rows, int64_t count, int64_t pitch, double position, int64_t alike) const {
    const int64_t step = interleaved ? 2 : 1, gap = interleaved ? 1 : pairs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
        // In double, since float angles drift by a position of a million.
        const double rate = frequencies[pair];
        double cos = std::cos(position * rate), sin = std::sin(position * rate);
        const double step_cos = count > alike ? std::cos(rate) : 1, step_sin = count > alike ? std::sin(rate) : 0;
        for (int64_t first = 0; first < count; first += alike) {
            const auto c = static_cast<float>(cos), s = static_cast<float>(sin);
            for (int64_t row = first; row < std::min(first + alike, count); ++row) {
                float &x = rows[row * pitch + step * pair], &y = rows[row * pitch + step * pair + gap];
                std::tie(x, y) = std::pair(x * c - y * s, y * c + x * s);
            }
            std::tie(cos, sin) = std::pair(cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin);
        }
    }
}

void Rotation::back(float* rows, int64_t count, int64_t pitch, const int32_t* distances, float direction) const {
    with_sizes(pitch, [=, phases = table.data(), side_by_side = interleaved](auto size, auto half) {
        for (int64_t row = 0; row < count; ++row) {
            const auto steps = steps_of(phases, half, distances[row]);
            const auto rotate = [&]<class Value>(int64_t pair, float* first, float* second, Value /*kind*/) {
                const auto [fine, coarse] = steps;
                const auto fine_cos = load<Value>(fine + pair), fine_sin = load<Value>(fine + half + pair);
                const auto coarse_cos = load<Value>(coarse + pair), coarse_sin = load<Value>(coarse + half + pair);
                const Value cos = fine_cos * coarse_cos - fine_sin * coarse_sin;
                const Value sin = fine_sin * coarse_cos + fine_cos * coarse_sin;
                const auto x = load<Value>(first), y = load<Value>(second);
                store(first, direction > 0 ? x * cos - y * sin : x * cos + y * sin);
                store(second, direction > 0 ? y * cos + x * sin : y * cos - x * sin);
            };
            float* vector = rows + row * size;
            int64_t pair = 0;
            if (side_by_side) {
                for (; pair < half; ++pair) rotate(pair, vector + 2 * pair, vector + 2 * pair + 1, 0.0F);
            } else {
                for (; pair + LANES <= half; pair += LANES) rotate(pair, vector + pair, vector + half + pair, Floats{});
                for (; pair < half; ++pair) rotate(pair, vector + pair, vector + half + pair, 0.0F);
            }
        }
    });
}

CodedKeys::CodedKeys(Scratch& scratch, const Vectors& keys, const Rotation& rotation)
    : keys(keys),
      rotation(rotation),
      centre(scratch.take<int16_t>(keys.width)),
      spread(scratch.take<int16_t>(keys.width)),
      centre_length(std::sqrt(dot(keys.centre, keys.centre, keys.width) + 1e-30F)),
      spread_length(std::sqrt(dot(keys.spread, keys.spread, keys.width))),
      widest_spread(*std::max_element(keys.spread, keys.spread + keys.width)) {
    for (int64_t at = 0; at < keys.width; ++at) {
        centre[at] = to_short(keys.centre[at] * (FULL_LENGTH / centre_length));
        spread[at] = to_short(keys.spread[at] * (ONE / widest_spread));
    }
}

void CodedKeys::read(int64_t first, const int32_t* slots, int64_t count, const int32_t* distances,
                     const Rows<int16_t>& rows) const {
    const Vectors stored = keys.from(first);
    float scales[TILE] = {}, row_scales[TILE];
    for (int64_t row = 0; row < count; ++row) scales[row] = stored.scale(slots[row]);

    // A key is its centre plus its deviation. Both are scaled so that the longest possible sum has FULL_LENGTH.
    int16_t centre_shares[2 * TILE], deviation_shares[2 * TILE];  // each twice, to fill a cell
    for (int64_t row = 0; row < count; row += LANES) {
        const Floats longest = centre_length + Floats(magnitude_bits(load(scales + row))) * (127.5F * spread_length);
        const Floats inverse = ONE / longest, of_centre = centre_length * inverse;
        const Floats of_deviation = load(scales + row) * (widest_spread * FULL_LENGTH / 256) * inverse;
        store(centre_shares + 2 * row, to_pairs(of_centre, of_centre));
        store(deviation_shares + 2 * row, to_pairs(of_deviation, of_deviation));
        store(row_scales + row, longest * (1 / FULL_LENGTH));
    }
    std::copy_n(row_scales, count, rows.scales);

    const int16_t *phases = rotation.short_table.data(), *centres = centre, *spreads = spread;
    rotation.with_sizes(
        keys.width, [&, numbers = rows.numbers ](auto width, auto pairs) __attribute__((always_inline)) {
            for (int64_t row = 0; row < count; ++row) {
                const auto centre_share = Shorts(fill_cells(centre_shares + 2 * row));
                const auto deviation_share = Shorts(fill_cells(deviation_shares + 2 * row));
                const uint8_t* codes = stored.at(slots[row]) + SCALE_BYTES;
                prefetch_past(codes, width);
                const auto unrotated = [&](int64_t at) {
                    const auto code = Shorts(load_short_bytes(codes + at) << 8 ^ 0x8080);  // 256 * (code - 127.5)
                    return plus(times(load<Shorts>(centres + at), centre_share),
                                times(times(code, load<Shorts>(spreads + at)), deviation_share));
                };
                const auto [fine, coarse] = Rotation::steps_of(phases, pairs, distances[slots[row]]);
                int16_t* out = numbers + row * width;
                for (int64_t at = 0; at < pairs; at += SHORT_LANES) {
                    const auto fine_cos = load<Shorts>(fine + at), fine_sin = load<Shorts>(fine + pairs + at);
                    const auto coarse_cos = load<Shorts>(coarse + at), coarse_sin = load<Shorts>(coarse + pairs + at);
                    const Shorts cos = times(fine_cos, coarse_cos) - times(fine_sin, coarse_sin);
                    const Shorts sin = times(fine_sin, coarse_cos) + times(fine_cos, coarse_sin);
                    const Shorts x = unrotated(at), y = unrotated(pairs + at);
                    store(out + at, minus(times(x, cos), times(y, sin)));
                    store(out + pairs + at, plus(times(y, cos), times(x, sin)));
                }
                for (int64_t at = 2 * pairs; at < width; at += SHORT_LANES) store(out + at, unrotated(at));
            }
        });
}

}  // namespace tkv
