// Stored vectors, in a float format or as codes. docs/state-format.md describes the codes.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"
#include "tieredkv.h"

namespace tkv {

constexpr int64_t SCALE_BYTES = 2;  // a bfloat16 before each vector's codes
constexpr float LEAST_SCALE = 1e-30F;

// In working memory a vector is a row: floats, padded with zeros to this pitch.
constexpr int64_t pitch_of(int64_t width) { return round_up(width, SHORT_LANES); }

// Slots are read a tile at a time, which stays in the first-level cache.
constexpr int64_t TILE = 48;

constexpr bool is_coded(int64_t format) { return format == TKV_INT8 || format == TKV_INT4; }
constexpr float top_code(int64_t format) { return format == TKV_INT8 ? 255 : 15; }

// Calls `function` with the format as a constant, so that its loops are compiled for each.
template <class Function>
TKV_INLINE void with_format(int64_t format, Function function) {
    switch (format) {
        case TKV_FLOAT32:
            return function(std::integral_constant<int, TKV_FLOAT32>{});
        case TKV_BFLOAT16:
            return function(std::integral_constant<int, TKV_BFLOAT16>{});
        case TKV_FLOAT16:
            return function(std::integral_constant<int, TKV_FLOAT16>{});
        case TKV_INT8:
            return function(std::integral_constant<int, TKV_INT8>{});
        default:
            return function(std::integral_constant<int, TKV_INT4>{});
    }
}

// LANES numbers or bare codes from dimension `at` of the first half of a stored vector, and those `half` further on.
template <int FORMAT>
TKV_INLINE std::pair<Floats, Floats> load_halves(const uint8_t* vector, int64_t at, int64_t half) {
    if constexpr (FORMAT == TKV_FLOAT32) {
        return {load(vector + 4 * at), load(vector + 4 * (at + half))};
    } else if constexpr (FORMAT == TKV_BFLOAT16) {
        return {Floats(load_shorts(vector + 2 * at) << 16), Floats(load_shorts(vector + 2 * (at + half)) << 16)};
    } else if constexpr (FORMAT == TKV_FLOAT16) {
        return {load_float16(vector + 2 * at), load_float16(vector + 2 * (at + half))};
    } else if constexpr (FORMAT == TKV_INT8) {
        const uint8_t* codes = vector + SCALE_BYTES + at;
        return {to_floats(load_bytes(codes)), to_floats(load_bytes(codes + half))};
    } else {
        const Ints both = load_bytes(vector + SCALE_BYTES + at);
        return {to_floats(both & 15), to_floats(both >> 4)};
    }
}

struct Vectors {
    uint8_t* data;
    int64_t stride, format, width;
    const float *centre = nullptr, *spread = nullptr;  // of each dimension, by which codes are standardised

    uint8_t* at(int64_t index) const { return data + index * stride; }
    float scale(int64_t index) const { return from_bfloat16(load<uint16_t>(at(index))); }

    void read_scales(int64_t count, float* scales) const {
        const uint8_t* vector = data;
#pragma GCC unroll 4
        for (int64_t index = 0, step = stride; index < count; ++index, vector += step) {
            store(scales + index, uint32_t{load<uint16_t>(vector)} << 16);
        }
    }

    // The vectors from `first` on.
    Vectors from(int64_t first) const { return {at(first), stride, format, width, centre, spread}; }

    // Fills `count` rows.
    void read(int64_t first, int64_t count, float* rows) const;
    void write(int64_t index, const float* row) const;
};

}  // namespace tkv
