// Matrix products, in floats or in 16-bit integers. `Number` is float or int16_t throughout.
//
// A product works on cells of 32 bits, each one float or a pair of integers. On x86 a pair costs as much to multiply as
// one float. A row of integers is scaled to a length of FULL_LENGTH, so no dot product can overflow, and its error is
// about 1e-5 of the two lengths' product: less than rounding the rows to float16 would cause.
#pragma once

#include <numeric>
#include <type_traits>

#include "simd.h"
#include "team.h"

namespace tkv {

constexpr float FULL_LENGTH = 32000;  // it leaves room for rounding

// The block of a result that stays in registers.
constexpr int PRODUCT_ROWS = REGISTERS > 16 ? 8 : 6, PRODUCT_VECTORS = REGISTERS > 16 ? 3 : 2;

template <class Number>
constexpr bool IS_INTEGER = std::is_same_v<Number, int16_t>;

template <class Number>
constexpr int64_t PER_CELL = IS_INTEGER<Number> ? 2 : 1;

template <class Number>
using Sums = std::conditional_t<IS_INTEGER<Number>, Ints, Floats>;

TKV_INLINE Floats add_products(Floats sums, Floats left, Floats right) { return sums + left * right; }
TKV_INLINE Ints add_products(Ints sums, Ints left, Ints right) { return add_dots(sums, Shorts(left), Shorts(right)); }

TKV_INLINE Floats fill_cells(const float* cell) { return fill(*cell); }
TKV_INLINE Ints fill_cells(const int16_t* cell) { return fill_ints(load<int32_t>(cell)); }

inline float sum_of(const float* numbers, int64_t count) {
    Floats sums{};
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) sums += load(numbers + at);
    return std::accumulate(numbers + at, numbers + count, total(sums));
}

// The total of the products of two rows of `pitch` floats.
TKV_INLINE float dot(const float* left, const float* right, int64_t pitch) {
    Floats sums{};
    for (int64_t at = 0; at < pitch; at += LANES) sums += load(left + at) * load(right + at);
    return total(sums);
}

// Rows made ready for a product. Row i stands for `scales[i]` times its numbers.
template <class Number>
struct Rows {
    Number* numbers;
    float *scales, *squares;  // `squares` are the squared lengths of the rows as they were given
    int64_t pitch;

    // With room for `count` rows, and for whole vectors of their scales.
    static Rows in(Scratch& scratch, int64_t count, int64_t pitch) {
        const int64_t padded = round_up(count, LANES);
        return {scratch.take<Number>(count * pitch), scratch.filled(padded), scratch.filled(padded), pitch};
    }

    // The rows from `first` on.
    Rows from(int64_t first) const { return {numbers + first * pitch, scales + first, squares + first, pitch}; }

    // Sets the first `count` rows.
    void set(int64_t count, const float* rows) const {
        with_pitch(pitch, [*this, count, rows](auto size) {
            for (int64_t start = 0; start < count; start += LANES) {
                from(start).set_some(std::min<int64_t>(LANES, count - start), size, rows + start * size);
            }
        });
    }

    // The first `count` rows as the right side of a product: cells [pitch / PER_CELL, lanes], with zeros after them.
    Number* across(Scratch& scratch, int64_t count, int64_t lanes) const {
        constexpr int64_t PER = PER_CELL<Number>;
        auto* cells = scratch.filled<Number>(pitch * lanes);
        for (int64_t row = 0; row < count; ++row) {
            for (int64_t at = 0; at < pitch; at += PER) {
                store(cells + at * lanes + row * PER, load<int32_t>(numbers + row * pitch + at));
            }
        }
        return cells;
    }

private:
    // At most LANES, whose lengths are found together.
    TKV_INLINE void set_some(int64_t count, auto size, const float* rows) const {
        Floats sums[LANES];
        for (int64_t row = 0; row < LANES; ++row) {
            Floats low{}, high{};
            for (int64_t at = 0; row < count && at < size; at += SHORT_LANES) {
                const float* given = rows + row * size + at;
                low += load(given) * load(given);
                high += load(given + LANES) * load(given + LANES);
            }
            sums[row] = low + high;
        }
        const Floats squared = totals(sums);
        const Floats scale = IS_INTEGER<Number> ? square_roots(squared + 1e-30F) * (1 / FULL_LENGTH) : fill(1);
        const Floats inverse = 1 / scale;
        for (int64_t row = 0; row < count; ++row) {
            squares[row] = squared[row];
            scales[row] = scale[row];
            if constexpr (IS_INTEGER<Number>) {
                for (int64_t at = 0; at < size; at += SHORT_LANES) {
                    const float* given = rows + row * size + at;
                    store(numbers + row * size + at,
                          to_shorts(load(given) * inverse[row], load(given + LANES) * inverse[row]));
                }
            } else {
                std::memcpy(numbers + row * size, rows + row * size, size * sizeof(float));
            }
        }
    }
};

// left [rows, depth] times right [depth, lanes], counted in cells. `lanes` is a multiple of LANES.
template <class Number>
struct Product {
    const Number* left;
    int64_t row_step, depth_step;  // in `left`
    const Number* right;
    int64_t rows, depth, lanes;

    // Calls `finish(row, lane, sums)` with each vector of the result.
    template <class Finish>
    TKV_INLINE void each(Finish finish) const {
        columns_from<PRODUCT_VECTORS>(0, finish);
    }

private:
    // What is left at the edges goes in smaller blocks.
    template <int VECTORS, class Finish>
    TKV_INLINE void columns_from(int64_t lane, Finish finish) const {
        constexpr int64_t WIDTH = int64_t{VECTORS} * LANES;
        for (; lane + WIDTH <= lanes; lane += WIDTH) rows_from<PRODUCT_ROWS, VECTORS>(0, lane, finish);
        if constexpr (VECTORS > 1) columns_from<VECTORS - 1>(lane, finish);
    }

    template <int ROWS, int VECTORS, class Finish>
    TKV_INLINE void rows_from(int64_t row, int64_t lane, Finish finish) const {
        for (; row + ROWS <= rows; row += ROWS) block<ROWS, VECTORS>(row, lane, finish);
        if constexpr (ROWS > 1) rows_from<(ROWS > 4 ? 4 : 1), VECTORS>(row, lane, finish);
    }

    template <int ROWS, int VECTORS, class Finish>
    TKV_INLINE void block(int64_t row, int64_t lane, Finish finish) const {
        constexpr int64_t PER = PER_CELL<Number>;
        Sums<Number> sums[ROWS][VECTORS] = {};
        const Number *weights = left + row * row_step * PER, *factors = right + lane * PER;
        for (int64_t at = 0; at < depth; ++at) {
            Sums<Number> loaded[VECTORS];
#pragma GCC unroll 4
            for (int64_t j = 0; j < VECTORS; ++j)
                loaded[j] = load<Sums<Number>>(factors + (at * lanes + j * LANES) * PER);
#pragma GCC unroll 8
            for (int64_t i = 0; i < ROWS; ++i) {
                const auto weight = fill_cells(weights + (i * row_step + at * depth_step) * PER);
#pragma GCC unroll 4
                for (int64_t j = 0; j < VECTORS; ++j) sums[i][j] = add_products(sums[i][j], weight, loaded[j]);
            }
        }
#pragma GCC unroll 8
        for (int64_t i = 0; i < ROWS; ++i) {
#pragma GCC unroll 4
            for (int64_t j = 0; j < VECTORS; ++j) finish(row + i, lane + j * LANES, to_floats(sums[i][j]));
        }
    }
};

// The dot products of `count` rows with the rows that were laid `across` so many lanes.
template <class Number>
Product<Number> dots(const Rows<Number>& rows, int64_t count, const Number* across, int64_t lanes) {
    const int64_t cells = rows.pitch / PER_CELL<Number>;
    return {rows.numbers, cells, 1, across, count, cells, lanes};
}

}  // namespace tkv
