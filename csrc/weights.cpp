#include "weights.h"

#include <array>

#include "k_quants.h"
#include "product.h"

namespace tkv {
namespace {

constexpr int32_t GGML_F32 = 0, GGML_Q8_0 = 8;
constexpr int64_t BLOCK = 32, BLOCK_BYTES = 2 + BLOCK;  // of Q8_0: a float16 scale, and then signed bytes
constexpr int64_t TILE_ROWS = 2, TILE_TOKENS = 4;       // of a product with few tokens
constexpr int64_t LINE_FLOATS = 16;                     // so that no two threads write to one cache line
constexpr int64_t PANEL = int64_t{PRODUCT_VECTORS} * LANES, BAND = 48;  // tokens, and rows of weights, in one product

bool is_matrix(const Node& node) { return node.ne[2] == 1 && node.ne[3] == 1; }

const uint8_t* row_of(const Node& node, int64_t row) {
    return static_cast<const uint8_t*>(node.data) + row * node.nb[1];
}

void widen(const uint8_t* blocks, int64_t width, float* row) {
    for (int64_t start = 0; start < width; start += BLOCK, blocks += BLOCK_BYTES) {
        const float scale = from_float16(load<uint16_t>(blocks));
        for (int64_t at = 0; at < BLOCK; at += LANES) {
            store(row + start + at, to_floats(load_bytes(blocks + 2 + at) ^ 128) * scale - 128 * scale);
        }
    }
}

// The products of two rows of weights with some tokens, a block at a time. `out` is [TILE_ROWS * TILE_TOKENS].
template <int TOKENS>
TKV_INLINE void multiply_tile(std::array<const uint8_t*, TILE_ROWS> rows, const int16_t* tokens, int64_t width,
                              Floats* out) {
    constexpr int64_t VECTORS = BLOCK / SHORT_LANES;
    Floats sums[TILE_ROWS][TOKENS] = {};
    for (int64_t start = 0, at = 0; start < width; start += BLOCK, at += BLOCK_BYTES) {
        prefetch_past(rows[0] + TILE_ROWS * at);
#pragma GCC unroll 2
        for (int64_t row = 0; row < TILE_ROWS; ++row) {
            const Floats scale = fill(from_float16(load<uint16_t>(rows[row] + at)));
            Shorts codes[VECTORS];
#pragma GCC unroll 4
            for (int64_t j = 0; j < VECTORS; ++j) codes[j] = load_signed_bytes(rows[row] + at + 2 + j * SHORT_LANES);
#pragma GCC unroll 4
            for (int64_t token = 0; token < TOKENS; ++token) {
                Ints dot{};
#pragma GCC unroll 4
                for (int64_t j = 0; j < VECTORS; ++j) {
                    dot = add_dots(dot, codes[j], load<Shorts>(tokens + token * width + start + j * SHORT_LANES));
                }
                sums[row][token] += to_floats(dot) * scale;
            }
        }
    }
#pragma GCC unroll 8
    for (int64_t each = 0; each < TILE_ROWS * TOKENS; ++each) out[each] = sums[each % TILE_ROWS][each / TILE_ROWS];
}

// For a draft, or a batch of decoding rows. The weights pass through the registers, while memory brings the next.
void multiply_few(const Node& product) {
    const Node &weights = *product.src[0], &inputs = *product.src[1];
    const int64_t width = weights.ne[0], outputs = weights.ne[1], tokens = inputs.ne[1];
    Scratch scratch;
    const auto shorts = Rows<int16_t>::in(scratch, tokens, width);
    for (int64_t token = 0; token < tokens; ++token) {
        shorts.from(token).set(1, reinterpret_cast<const float*>(row_of(inputs, token)));
    }
    // Few bands, since a thread reads memory at full speed only in a long run.
    const int64_t band_rows = round_up(blocks_for(outputs, 2 * Team::size()), LINE_FLOATS);
    Team::share(blocks_for(outputs, band_rows), [&](int64_t band) {
        for (int64_t first = band * band_rows; first < std::min(outputs, (band + 1) * band_rows); first += TILE_ROWS) {
            const int64_t last = std::min(first + 1, outputs - 1);
            const std::array rows{row_of(weights, first), row_of(weights, last)};
            for (int64_t start = 0; start < tokens; start += TILE_TOKENS) {
                const int64_t some = std::min(TILE_TOKENS, tokens - start);
                const int16_t* numbers = shorts.from(start).numbers;
                Floats sums[TILE_ROWS * TILE_TOKENS];
                if (some == 4) multiply_tile<4>(rows, numbers, width, sums);
                if (some == 3) multiply_tile<3>(rows, numbers, width, sums);
                if (some == 2) multiply_tile<2>(rows, numbers, width, sums);
                if (some == 1) multiply_tile<1>(rows, numbers, width, sums);
                for (int64_t token = start; token < start + some; ++token) {
                    float* out = static_cast<float*>(product.data) + token * outputs;
                    out[first] = total(sums[(token - start) * TILE_ROWS]) * shorts.scales[token];
                    out[last] = total(sums[(token - start) * TILE_ROWS + 1]) * shorts.scales[token];
                }
            }
        }
    });
}

}  // namespace

bool suits_short_product(const Node& product, bool is_repacked) {
    const Node &weights = *product.src[0], &inputs = *product.src[1];
    const bool is_plain = weights.type == GGML_Q8_0 && weights.extra == nullptr;
    const bool are_few = inputs.ne[1] > 1 && inputs.ne[1] < MANY_TOKENS;
    const bool is_served = is_plain || (are_few && is_served_k_quant(weights, is_repacked));
    const bool has_rows = inputs.type == GGML_F32 && inputs.nb[0] == sizeof(float) && is_matrix(inputs);
    return HAS_FAST_DOTS && is_served && is_matrix(weights) && has_rows && inputs.ne[1] > 0;
}

void multiply_weights(const Node& product) {
    const Node &weights = *product.src[0], &inputs = *product.src[1];
    const int64_t width = weights.ne[0], outputs = weights.ne[1], tokens = inputs.ne[1];
    if (weights.type != GGML_Q8_0) return multiply_k_quants(product);
    if (tokens < MANY_TOKENS) return multiply_few(product);
    const int64_t panels = blocks_for(tokens, PANEL);
    const auto lanes_of = [&](int64_t panel) { return round_up(std::min(PANEL, tokens - panel * PANEL), LANES); };

    Scratch shared;
    auto* across = shared.take<int16_t>(panels * PANEL * width);
    float* token_scales = shared.filled(panels * PANEL);
    Team::share(panels, [&](int64_t panel) {
        Scratch scratch;
        const int64_t first = panel * PANEL, some = std::min(PANEL, tokens - first);
        const auto rows = Rows<int16_t>::in(scratch, some, width);
        for (int64_t token = 0; token < some; ++token) {
            rows.from(token).set(1, reinterpret_cast<const float*>(row_of(inputs, first + token)));
        }
        std::copy_n(rows.scales, some, token_scales + first);
        std::copy_n(rows.across(scratch, some, lanes_of(panel)), lanes_of(panel) * width, across + first * width);
    });

    Team::share(blocks_for(outputs, BAND), [&](int64_t band) {
        Scratch scratch;
        const int64_t first = band * BAND, some = std::min(BAND, outputs - first);
        const auto rows = Rows<int16_t>::in(scratch, some, width);
        float *row = scratch.take(width), *results = scratch.take(BAND * PANEL);
        for (int64_t output = 0; output < some; ++output) {
            widen(row_of(weights, first + output), width, row);
            rows.from(output).set(1, row);
        }
        for (int64_t panel = 0; panel < panels; ++panel) {
            const int64_t start = panel * PANEL;
            dots(rows, some, across + start * width, lanes_of(panel))
                .each([=](int64_t output, int64_t lane, Floats sums) {
                    store(results + output * PANEL + lane,
                          sums * load(token_scales + start + lane) * rows.scales[output]);
                });
            for (int64_t token = start; token < std::min(start + PANEL, tokens); ++token) {
                float* out = static_cast<float*>(product.data) + token * outputs + first;
                for (int64_t output = 0; output < some; ++output) out[output] = results[output * PANEL + token - start];
            }
        }
    });
}

}  // namespace tkv
