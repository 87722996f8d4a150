#include "codec.h"

namespace tkv {
namespace {

template <int FORMAT>
void read_in_lanes(const Vectors vectors, int64_t count, float* rows) {
    const int64_t half = vectors.width / 2;
    for (int64_t at = 0; at < half; at += LANES) {
        const auto range = [&](const float* numbers, int64_t start) {
            return is_coded(FORMAT) ? load(numbers + start) : Floats{};
        };
        const Floats low_centre = range(vectors.centre, at), high_centre = range(vectors.centre, at + half);
        const Floats low_spread = range(vectors.spread, at), high_spread = range(vectors.spread, at + half);
        // The vectors are the inner loop, since one is too short to pay for starting a loop.
        for (int64_t index = 0; index < count; ++index) {
            auto [low, high] = load_halves<FORMAT>(vectors.at(index), at, half);
            if constexpr (is_coded(FORMAT)) {
                const float scale = vectors.scale(index), middle = top_code(FORMAT) / 2;
                low = low_centre + low_spread * ((low - middle) * scale);
                high = high_centre + high_spread * ((high - middle) * scale);
            }
            store(rows + index * vectors.width + at, low);
            store(rows + index * vectors.width + at + half, high);
        }
    }
}

float read_number(const Vectors& vectors, int64_t index, int64_t at) {
    const uint8_t* vector = vectors.at(index);
    if (vectors.format == TKV_FLOAT32) return load<float>(vector + 4 * at);
    if (vectors.format == TKV_BFLOAT16) return from_bfloat16(load<uint16_t>(vector + 2 * at));
    if (vectors.format == TKV_FLOAT16) return from_float16(load<uint16_t>(vector + 2 * at));
    const int64_t bytes = vectors.stride - SCALE_BYTES;
    const uint8_t byte = vector[SCALE_BYTES + at % bytes];
    const int nibble = at < bytes ? byte & 15 : byte >> 4;
    const auto code = static_cast<float>(vectors.format == TKV_INT8 ? byte : nibble);
    return vectors.centre[at] + vectors.spread[at] * ((code - top_code(vectors.format) / 2) * vectors.scale(index));
}

void write_codes(const Vectors vectors, uint8_t* vector, const float* __restrict row) {
    const float top = top_code(vectors.format);
    const auto standard = [&](int64_t at) { return (row[at] - vectors.centre[at]) / vectors.spread[at]; };
    int32_t largest = 0;  // as bits, which keeps a NaN
    for (int64_t at = 0; at < vectors.width; ++at) {
        largest = std::max(largest, std::bit_cast<int32_t>(standard(at)) & 0x7FFFFFFF);
    }
    const uint16_t stored = to_bfloat16(greater(LEAST_SCALE, std::bit_cast<float>(largest) / (top / 2)));
    const float scale = from_bfloat16(stored);
    const auto code = [&](int64_t at) {
        return std::bit_cast<uint32_t>(lesser(greater(standard(at) / scale + top / 2, 0.0F), top) + ROUNDER) & 255;
    };
    store(vector, stored);
    uint8_t* __restrict codes = vector + SCALE_BYTES;
    const int64_t bytes = vectors.stride - SCALE_BYTES;
    for (int64_t at = 0; at < bytes; ++at) codes[at] = code(at);
    for (int64_t at = bytes; at < vectors.width; ++at) codes[at - bytes] |= code(at) << 4;
}

}  // namespace

void Vectors::read(int64_t first, int64_t count, float* rows) const {
    const int64_t pitch = pitch_of(width);
    if (pitch == width) return with_format(format, [&](auto each) { read_in_lanes<each>(from(first), count, rows); });
    for (int64_t index = 0; index < count; ++index) {
        for (int64_t at = 0; at < pitch; ++at) {
            rows[index * pitch + at] = at < width ? read_number(*this, first + index, at) : 0;
        }
    }
}

void Vectors::write(int64_t index, const float* row) const {
    uint8_t* vector = at(index);
    const int64_t count = width;
    if (format == TKV_FLOAT32) {
        std::memcpy(vector, row, count * sizeof(float));
    } else if (format == TKV_BFLOAT16) {
        for (int64_t at = 0; at < count; ++at) store(vector + 2 * at, to_bfloat16(row[at]));
    } else if (format == TKV_FLOAT16) {
        for (int64_t at = 0; at < count; ++at) store(vector + 2 * at, to_float16(row[at]));
    } else {
        write_codes(*this, vector, row);
    }
}

}  // namespace tkv
