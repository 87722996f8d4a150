#include "codec.h"

namespace tkv {
namespace {

template <int FORMAT>
void read_in_lanes(const Vectors vectors, auto width, int64_t count, float* rows) {
    const int64_t half = width / 2;
    for (int64_t index = 0; index < count; ++index) {
        prefetch_past(vectors.at(index), is_coded(FORMAT) ? width : 2 * width);
        const float scale = is_coded(FORMAT) ? vectors.scale(index) : 1, middle = scale * (top_code(FORMAT) / 2);
        const auto restore = [&](int64_t at, Floats numbers) {
            if constexpr (is_coded(FORMAT)) {
                numbers = load(vectors.centre + at) + load(vectors.spread + at) * (numbers * scale - middle);
            }
            store(rows + index * width + at, numbers);
        };
        for (int64_t at = 0; at < half; at += LANES) {
            const auto [low, high] = load_halves<FORMAT>(vectors.at(index), at, half);
            restore(at, low);
            restore(at + half, high);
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
    if (pitch == width) {
        return with_format(format, [&](auto kind) {
            with_pitch(pitch, [&](auto size) { read_in_lanes<decltype(kind)::value>(from(first), size, count, rows); });
        });
    }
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
