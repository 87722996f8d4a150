#include "k_quants.h"

#include "simd.h"
#include "team.h"

#ifdef TKV_X86

namespace tkv {
namespace {

constexpr int32_t GGML_Q4_K = 12, GGML_Q6_K = 14;
constexpr int64_t SUPER = 256;  // numbers in a block
constexpr int64_t K_BAND = 32;  // a thread takes a multiple of so many rows of weights at a time

// A block of one token.
struct alignas(32) Rounded {
    int8_t codes[SUPER];
    int16_t sums_of_16[16], sums_of_32[8];
    float scale;
};

// A block of each of eight rows. A number is `scales * part's scale * code - offsets * part's offset`.
struct Q4Blocks {
    static constexpr int64_t ROWS = 8;
    uint16_t scales[ROWS], offsets[ROWS];  // float16
    uint32_t parts[8][3];                  // for each part of 32 numbers, the rows' scales and offsets in 6 bits
    uint8_t codes[4][4][ROWS][8];          // the low halves are of one part, and the high halves of the next
};

// A number is `scale * part's scale * (code - 32)`.
struct Q6Block {
    uint8_t lows[2][2][32], highs[2][32];  // four bits of each code, and two
    int8_t parts[16];
    uint16_t scale;  // float16
};

TKV_INLINE __m256i bits_at(__m256i bytes, int shift, char mask) {
    return _mm256_and_si256(_mm256_srli_epi16(bytes, shift), _mm256_set1_epi8(mask));
}

void round_block(const float* numbers, Rounded& block) {
    int32_t bits = 0;  // of the largest magnitude, so that a NaN is kept
    for (int64_t at = 0; at < SUPER; ++at) bits = std::max(bits, load<int32_t>(numbers + at) & INT32_MAX);
    const auto largest = std::bit_cast<float>(bits);
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    block.scale = largest / 127;
    for (int64_t at = 0; at < SUPER; ++at) {
        block.codes[at] = static_cast<int8_t>(std::bit_cast<int32_t>(numbers[at] * inverse + ROUNDER));
    }
    for (int64_t part = 0; part < 16; ++part) {
        int16_t sum = 0;
        for (int64_t at = 0; at < 16; ++at) sum = static_cast<int16_t>(sum + block.codes[16 * part + at]);
        block.sums_of_16[part] = sum;
        block.sums_of_32[part / 2] = static_cast<int16_t>(sum + (part % 2 == 1 ? block.sums_of_16[part - 1] : 0));
    }
}

// A Q4Blocks, ready for any number of tokens. A vector of codes has eight of each of four rows.
class Q4Unpacked {
public:
    TKV_INLINE explicit Q4Unpacked(const Q4Blocks& blocks)
        : scales(_mm256_cvtph_ps(load<__m128i>(blocks.scales))),
          offsets(_mm256_cvtph_ps(load<__m128i>(blocks.offsets))) {
        for (int pair = 0; pair < 4; ++pair) {
            const __m128i even = unpack_part(blocks.parts[2 * pair], 2 * pair);
            const __m128i odd = unpack_part(blocks.parts[2 * pair + 1], 2 * pair + 1);
            part_offsets[pair] = _mm256_cvtepu8_epi16(_mm_unpackhi_epi8(even, odd));
            for (int piece = 0; piece < 4; ++piece) {
                for (int half = 0; half < 2; ++half) {
                    const auto both = load<__m256i>(blocks.codes[pair][piece][4 * half]);
                    codes[2 * pair][piece][half] = bits_at(both, 0, 15);
                    codes[2 * pair + 1][piece][half] = bits_at(both, 4, 15);
                }
            }
        }
    }

    // Adds to each token's eight sums.
    template <int TOKENS>
    TKV_INLINE void add_products(const Rounded* tokens, __m256* sums) const {
        __m256i wide[TOKENS][2] = {};
#pragma GCC unroll 1
        for (int part = 0; part < 8; ++part) {
            __m256i narrow[TOKENS][2] = {};
#pragma GCC unroll 4
            for (int piece = 0; piece < 4; ++piece) {
#pragma GCC unroll 2
                for (int token = 0; token < TOKENS; ++token) {
                    const __m256i eight =
                        _mm256_set1_epi64x(load<int64_t>(tokens[token].codes + 32 * part + 8 * piece));
                    for (int half = 0; half < 2; ++half) {
                        const __m256i dots = _mm256_maddubs_epi16(codes[part][piece][half], eight);
                        narrow[token][half] = _mm256_add_epi16(narrow[token][half], dots);
                    }
                }
            }
            for (int token = 0; token < TOKENS; ++token) {
                for (int half = 0; half < 2; ++half) {
                    const __m256i scaled = _mm256_madd_epi16(narrow[token][half], part_scales[part][half]);
                    wide[token][half] = _mm256_add_epi32(wide[token][half], scaled);
                }
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            __m256i less{};
            for (int pair = 0; pair < 4; ++pair) {
                const __m256i both = _mm256_set1_epi32(load<int32_t>(tokens[token].sums_of_32 + 2 * pair));
                less = _mm256_add_epi32(less, _mm256_madd_epi16(part_offsets[pair], both));
            }
            const __m256i dots = _mm256_permute4x64_epi64(_mm256_hadd_epi32(wide[token][0], wide[token][1]), 0xD8);
            sums[token] +=
                (_mm256_cvtepi32_ps(dots) * scales - _mm256_cvtepi32_ps(less) * offsets) * tokens[token].scale;
        }
    }

private:
    // Keeps the part's scales. Returns them as eight bytes, and then its offsets.
    TKV_INLINE __m128i unpack_part(const uint32_t* packed, int part) {
        const auto words = load<__m128i>(packed);  // the fourth is not used
        const __m128i low = _mm_srlv_epi32(_mm_shuffle_epi32(words, 0x98), _mm_setr_epi32(0, 0, 0, 4));
        const __m128i high = _mm_srli_epi32(_mm_shuffle_epi32(words, 0x50), 2);
        const __m128i bytes =
            (low & _mm_set1_epi64x(0x0F0F0F0F3F3F3F3F)) | (high & _mm_set1_epi64x(0x3030303000000000));
        constexpr int64_t NEXT = 0x0001000100010001, FIRST = static_cast<int64_t>(0x8000800080008000);
        for (int half = 0; half < 2; ++half) {
            const int64_t row = FIRST + 4 * half * NEXT;
            const __m256i places = _mm256_setr_epi64x(row, row + NEXT, row + 2 * NEXT, row + 3 * NEXT);
            part_scales[part][half] = _mm256_shuffle_epi8(_mm256_broadcastq_epi64(bytes), places);
        }
        return bytes;
    }

    __m256 scales, offsets;
    __m256i codes[8][4][2], part_scales[8][2], part_offsets[4];
};

// `inputs` are [blocks, tokens], and `out` is [tokens, outputs] from the first of the eight rows on.
void multiply_q4(const Q4Blocks* row, int64_t blocks, const Rounded* inputs, int64_t tokens, float* out,
                 int64_t outputs) {
    __m256 sums[MANY_TOKENS];
    for (int64_t token = 0; token < tokens; ++token) sums[token] = __m256{};
    for (int64_t block = 0; block < blocks; ++block, inputs += tokens) {
        prefetch_past(row + block, sizeof(Q4Blocks));
        const Q4Unpacked unpacked(row[block]);
        int64_t token = 0;
        for (; token + 2 <= tokens; token += 2) unpacked.add_products<2>(inputs + token, sums + token);
        if (token < tokens) unpacked.add_products<1>(inputs + token, sums + token);
    }
    for (int64_t token = 0; token < tokens; ++token) store(out + token * outputs, sums[token]);
}

// As `multiply_q4`, for one row.
void multiply_q6(const Q6Block* row, int64_t blocks, const Rounded* inputs, int64_t tokens, float* out,
                 int64_t outputs) {
    __m256 sums[MANY_TOKENS];
    for (int64_t token = 0; token < tokens; ++token) sums[token] = __m256{};
    for (const Q6Block* block = row; block < row + blocks; ++block, inputs += tokens) {
        prefetch_past(block, sizeof(Q6Block));
        const __m256i parts = _mm256_cvtepi8_epi16(load<__m128i>(block->parts));
        __m256i codes[8], scales[8];
#pragma GCC unroll 8
        for (int at = 0; at < 8; ++at) {
            const __m256i low = bits_at(load<__m256i>(block->lows[at / 4][at % 2]), at % 4 / 2 * 4, 15);
            codes[at] = low | _mm256_slli_epi16(bits_at(load<__m256i>(block->highs[at / 4]), at % 4 * 2, 3), 4);
            const int64_t first = 0x0101010101010101 * 2 * at;
            const __m128i places = _mm_set_epi64x(first + 0x0101010101010101, first);
            scales[at] = _mm256_cvtepi8_epi16(_mm_shuffle_epi8(load<__m128i>(block->parts), places));
        }
        const float scale = from_float16(block->scale);
        for (int64_t token = 0; token < tokens; ++token) {
            const Rounded& input = inputs[token];
            __m256i dots{};
#pragma GCC unroll 8
            for (int at = 0; at < 8; ++at) {
                const __m256i pairs = _mm256_maddubs_epi16(codes[at], load<__m256i>(input.codes + 32 * at));
                dots = _mm256_add_epi32(dots, _mm256_madd_epi16(pairs, scales[at]));
            }
            const __m256i less = _mm256_slli_epi32(_mm256_madd_epi16(parts, load<__m256i>(input.sums_of_16)), 5);
            sums[token] += _mm256_cvtepi32_ps(_mm256_sub_epi32(dots, less)) * (scale * input.scale);
        }
    }
    for (int64_t token = 0; token < tokens; ++token) {
        const __m128 four = _mm256_castps256_ps128(sums[token]) + _mm256_extractf128_ps(sums[token], 1);
        out[token * outputs] = (four[0] + four[2]) + (four[1] + four[3]);
    }
}

}  // namespace

bool is_served_k_quant(const Node& weights, bool is_repacked) {
    return weights.type == GGML_Q4_K ? is_repacked : weights.type == GGML_Q6_K && weights.extra == nullptr;
}

void multiply_k_quants(const Node& product) {
    const Node &weights = *product.src[0], &inputs = *product.src[1];
    const int64_t blocks = weights.ne[0] / SUPER, outputs = weights.ne[1], tokens = inputs.ne[1];
    Scratch scratch;
    auto* rounded = scratch.take<Rounded>(blocks * tokens);
    for (int64_t at = 0; at < blocks * tokens; ++at) {
        const uint8_t* token = static_cast<const uint8_t*>(inputs.data) + at % tokens * inputs.nb[1];
        round_block(reinterpret_cast<const float*>(token) + at / tokens * SUPER, rounded[at]);
    }
    const int64_t band_rows = round_up(blocks_for(outputs, 2 * Team::size()), K_BAND);
    Team::share(blocks_for(outputs, band_rows), [&](int64_t band) {
        const bool is_q4 = weights.type == GGML_Q4_K;
        for (int64_t row = band * band_rows; row < std::min(outputs, (band + 1) * band_rows);
             row += is_q4 ? Q4Blocks::ROWS : 1) {
            const void* first = static_cast<const uint8_t*>(weights.data) + row * weights.nb[1];
            float* out = static_cast<float*>(product.data) + row;
            is_q4 ? multiply_q4(static_cast<const Q4Blocks*>(first), blocks, rounded, tokens, out, outputs)
                  : multiply_q6(static_cast<const Q6Block*>(first), blocks, rounded, tokens, out, outputs);
        }
    });
}

}  // namespace tkv

#else

bool tkv::is_served_k_quant(const Node& /*weights*/, bool /*is_repacked*/) { return false; }
void tkv::multiply_k_quants(const Node& /*product*/) {}

#endif
