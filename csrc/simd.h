// Vectors of numbers, in the extensions that GCC and Clang share. Only this and k_quants.cpp name instructions.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(TKV_AVX512_BUILD) || defined(TKV_AVX2_BUILD)
#define TKV_X86 1
#include <immintrin.h>
#elif defined(TKV_NEON_BUILD)
#include <arm_neon.h>
#endif

#define TKV_INLINE inline __attribute__((always_inline))

namespace tkv {

#if defined(TKV_AVX512_BUILD)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(TKV_AVX2_BUILD)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(TKV_NEON_BUILD)
constexpr int LANES = 4, REGISTERS = 32;
#elif defined(TKV_LANES)  // so that tests can try any width on any processor
constexpr int LANES = TKV_LANES, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int64_t SHORT_LANES = int64_t{2} * LANES;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using Words = uint16_t __attribute__((vector_size(4 * LANES)));

constexpr int64_t blocks_for(int64_t count, int64_t block) { return (count + block - 1) / block; }
constexpr int64_t round_up(int64_t count, int64_t block) { return blocks_for(count, block) * block; }

template <int64_t VALUE>
using Constant = std::integral_constant<int64_t, VALUE>;

// Calls `function` with the pitch of a row, as a constant if it is a common one. Loops over so few vectors are
// otherwise mostly overhead.
template <class Function>
TKV_INLINE void with_pitch(int64_t pitch, Function function) {
    if (pitch == 64) return function(Constant<64>{});
    if (pitch == 128) return function(Constant<128>{});
    function(pitch);
}

// Loads and stores need no alignment.
template <class Value = Floats>
TKV_INLINE Value load(const void* from) {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class Value>
TKV_INLINE void store(void* to, Value value) {
    std::memcpy(to, &value, sizeof value);
}

// Starts to bring into the cache what lies some way past these bytes. The processor's own prefetching stops at each
// page. Call it a little at a time from within a loop, so that memory works while the loop does.
TKV_INLINE void prefetch_past(const void* start, int64_t bytes = 1, uintptr_t distance = 4096) {
    for (int64_t line = 0; line < bytes; line += 64) {
        const uintptr_t address = reinterpret_cast<uintptr_t>(start) + line + distance;  // it may lie outside any array
        __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
    }
}

TKV_INLINE Floats fill(float value) { return value - Floats{}; }
TKV_INLINE Ints fill_ints(int32_t value) { return value - Ints{}; }
TKV_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
TKV_INLINE Floats to_floats(Floats value) { return value; }

// Integers wrap round. Only a damaged state or a NaN makes them overflow, which must not be undefined.
TKV_INLINE Floats plus(Floats one, Floats other) { return one + other; }
TKV_INLINE Ints plus(Ints one, Ints other) { return Ints(Bits(one) + Bits(other)); }
TKV_INLINE Shorts plus(Shorts one, Shorts other) { return Shorts(Words(one) + Words(other)); }
TKV_INLINE Shorts minus(Shorts one, Shorts other) { return Shorts(Words(one) - Words(other)); }

// If either is NaN, these give `other`.
template <class Value>
TKV_INLINE Value greater(Value one, Value other) {
    return one > other ? one : other;
}

template <class Value>
TKV_INLINE Value lesser(Value one, Value other) {
    return one < other ? one : other;
}

// Lane i of the result is lane `Source::of(i)` of `low` and `high` laid end to end.
template <class Source, class Vector, int... LANE>
TKV_INLINE Vector shuffle(Vector low, Vector high, std::integer_sequence<int, LANE...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(low, high, Source::of(LANE)...);
#else
    return __builtin_shuffle(low, high, decltype(low < high){Source::of(LANE)...});
#endif
}

template <class Source, class Vector>
TKV_INLINE Vector shuffle(Vector low, Vector high) {
    return shuffle<Source>(low, high, std::make_integer_sequence<int, sizeof(low) / sizeof(low[0])>{});
}

// With FLIP, each lane takes the one whose number differs in that bit. A lane whose number has the bit PICK takes it
// from the second vector.
template <int FLIP, int PICK>
struct Exchange {
    static constexpr int of(int lane) { return (lane ^ FLIP) + ((lane & PICK) != 0 ? LANES : 0); }
};

// The first or the second HALF of what takes a lane from each vector in turn.
template <int HALF>
struct Interleave {
    static constexpr int of(int lane) { return (HALF * LANES + lane) / 2 + lane % 2 * LANES; }
};

struct EvenLanes {
    static constexpr int of(int lane) { return 2 * lane; }
};

template <int STEP = LANES / 2>
TKV_INLINE float total(Floats value) {
    if constexpr (STEP == 0) {
        return value[0];
    } else {
        return total<STEP / 2>(value + shuffle<Exchange<STEP, 0>>(value, value));
    }
}

template <int STEP = LANES / 2, class Vector>
TKV_INLINE auto greatest(Vector value) {
    if constexpr (STEP == 0) {
        return value[0];
    } else {
        return greatest<STEP / 2>(greater(value, shuffle<Exchange<STEP, 0>>(value, value)));
    }
}

// Lane i of the result is the total of `vectors[i]`. It is several times quicker than LANES calls of `total`.
template <int STEP = LANES / 2, class Vector>
TKV_INLINE Vector totals(const Vector* vectors) {
    if constexpr (STEP == 0) {
        return vectors[0];
    } else {
        const Vector low = totals<STEP / 2>(vectors), high = totals<STEP / 2>(vectors + STEP);
        return plus(shuffle<Exchange<0, STEP>>(low, high), shuffle<Exchange<STEP, STEP>>(low, high));
    }
}

// The bits of a magnitude order as the magnitudes do, and those of NaN are above all others.
TKV_INLINE Ints magnitude_bits(Floats value) { return Ints(value) & 0x7FFFFFFF; }

// Adding it to a number under 2^22 leaves the nearest integer in the low bits of the sum.
constexpr float ROUNDER = 0x1.8p23F;

// Both vectors rounded to 16-bit integers, end to end.
TKV_INLINE Shorts to_shorts(Floats low, Floats high) {
    return shuffle<EvenLanes>(Shorts(low + ROUNDER), Shorts(high + ROUNDER));
}

// Both vectors rounded to 16-bit integers, each lane of `even` beside that of `odd`.
TKV_INLINE Shorts to_pairs(Floats even, Floats odd) {
    return Shorts((Bits(even + ROUNDER) & 0xFFFF) | Bits(odd + ROUNDER) << 16);
}

// Two to the power of `value`, which is at most 127. It is 0 from -127 down. ROUGH has an error of 3e-6, not 1e-7.
template <bool ROUGH = false>
TKV_INLINE Floats exp2(Floats value) {
    value = greater(fill(-127), value);
    const Floats biased = value + (ROUNDER + 127), x = value - (biased - (ROUNDER + 127));
    const auto power = Floats(Bits(biased) << 23);
    if constexpr (ROUGH) {
        return power * (1 + x * (0.69312420F + x * (0.24022649F + x * (0.05590643F + x * 0.00966637F))));
    }
    const Floats rest = 0.05550327F + x * (0.00961806F + x * (0.00134004F + x * 0.00015461F));
    return power * (1 + x * (0.69314718F + x * (0.24022651F + x * rest)));
}

TKV_INLINE Floats square_roots(Floats value) {
    for (int lane = 0; lane < LANES; ++lane) value[lane] = std::sqrt(value[lane]);
    return value;
}

TKV_INLINE float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// It rounds to the nearest, and a tie to the even one, as PyTorch does.
TKV_INLINE uint16_t to_bfloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7FC0 : static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// What follows differs between processors. The portable forms, which come last, define the results.
//
//   load_bytes       LANES unsigned bytes, widened
//   load_shorts      LANES unsigned 16-bit numbers, widened
//   load_short_bytes SHORT_LANES unsigned bytes, widened to 16 bits
//   load_signed_bytes the same of signed bytes
//   byte_dots        in each 16-bit lane, the dot product of a pair of unsigned bytes and a pair that are under 64
//   add_dots         to each lane of `sums`, the dot product of that lane's pairs in `left` and `right`
//   times            the rounded product of fractions of 32,768

#if defined(TKV_AVX512_BUILD)

TKV_INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
TKV_INLINE Bits load_shorts(const void* from) { return Bits(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
TKV_INLINE Floats load_float16(const void* from) { return Floats(_mm512_cvtph_ps(load<__m256i>(from))); }
TKV_INLINE Words load_short_bytes(const void* from) { return Words(_mm512_cvtepu8_epi16(load<__m256i>(from))); }
TKV_INLINE Shorts load_signed_bytes(const void* from) { return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
TKV_INLINE Words byte_dots(Words bytes, Words small) {
    return Words(_mm512_maddubs_epi16(__m512i(bytes), __m512i(small)));
}
TKV_INLINE Ints add_dots(Ints sums, Shorts left, Shorts right) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(left), __m512i(right)));
}
TKV_INLINE Shorts times(Shorts left, Shorts right) {
    return Shorts(_mm512_mulhrs_epi16(__m512i(left), __m512i(right)));
}

#elif defined(TKV_AVX2_BUILD)

TKV_INLINE Ints load_bytes(const void* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
TKV_INLINE Bits load_shorts(const void* from) { return Bits(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
TKV_INLINE Floats load_float16(const void* from) { return Floats(_mm256_cvtph_ps(load<__m128i>(from))); }
TKV_INLINE Words load_short_bytes(const void* from) { return Words(_mm256_cvtepu8_epi16(load<__m128i>(from))); }
TKV_INLINE Shorts load_signed_bytes(const void* from) { return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
TKV_INLINE Words byte_dots(Words bytes, Words small) {
    return Words(_mm256_maddubs_epi16(__m256i(bytes), __m256i(small)));
}
TKV_INLINE Ints add_dots(Ints sums, Shorts left, Shorts right) {
    return Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(left), __m256i(right))));
}
TKV_INLINE Shorts times(Shorts left, Shorts right) {
    return Shorts(_mm256_mulhrs_epi16(__m256i(left), __m256i(right)));
}

#elif defined(TKV_NEON_BUILD)

TKV_INLINE Ints load_bytes(const void* from) {
    return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}
TKV_INLINE Bits load_shorts(const void* from) { return Bits(vmovl_u16(load<uint16x4_t>(from))); }
TKV_INLINE Floats load_float16(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
TKV_INLINE Words load_short_bytes(const void* from) { return Words(vmovl_u8(load<uint8x8_t>(from))); }
TKV_INLINE Shorts load_signed_bytes(const void* from) { return Shorts(vmovl_s8(load<int8x8_t>(from))); }
TKV_INLINE Words byte_dots(Words bytes, Words small) {
    const auto one = uint8x16_t(bytes), other = uint8x16_t(small);
    return Words(vpaddq_u16(vmull_u8(vget_low_u8(one), vget_low_u8(other)), vmull_high_u8(one, other)));
}
TKV_INLINE Ints add_dots(Ints sums, Shorts left, Shorts right) {
    const auto one = int16x8_t(left), other = int16x8_t(right);
    const int32x4_t low = vmull_s16(vget_low_s16(one), vget_low_s16(other)), high = vmull_high_s16(one, other);
    return Ints(vaddq_s32(int32x4_t(sums), vpaddq_s32(low, high)));
}
TKV_INLINE Shorts times(Shorts left, Shorts right) { return Shorts(vqrdmulhq_s16(int16x8_t(left), int16x8_t(right))); }

#endif

#if defined(TKV_X86)

TKV_INLINE float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }
TKV_INLINE uint16_t to_float16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(TKV_NEON_BUILD)

TKV_INLINE float from_float16(uint16_t bits) { return load<__fp16>(&bits); }
TKV_INLINE uint16_t to_float16(float value) {
    const __fp16 half = value;
    return load<uint16_t>(&half);
}

#else

TKV_INLINE float from_float16(uint16_t bits) {
    const uint32_t size = bits & 0x7FFFU, sign = (bits & 0x8000U) << 16;
    if (size < 0x400) return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F));
    return std::bit_cast<float>(sign | (size < 0x7C00 ? (size << 13) + (112U << 23) : size << 13 | 0x7F800000));
}

TKV_INLINE uint16_t to_float16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
    if (std::isnan(value)) return 0x7E00;
    // The last bit of 0.5 is worth the least float16, so adding it does the rounding.
    if (size < 113U << 23) return sign | (std::bit_cast<uint32_t>(std::abs(value) + 0.5F) - 0x3F000000);
    return sign | lesser((size + 0xFFF + (size >> 13 & 1) - (112U << 23)) >> 13, 0x7C00U);
}

TKV_INLINE Ints load_bytes(const void* from) {
    return __builtin_convertvector(load<uint8_t __attribute__((vector_size(LANES)))>(from), Ints);
}
TKV_INLINE Bits load_shorts(const void* from) {
    return __builtin_convertvector(load<uint16_t __attribute__((vector_size(2 * LANES)))>(from), Bits);
}
TKV_INLINE Floats load_float16(const void* from) {
    const Bits bits = load_shorts(from);
    Floats result{};
    for (int lane = 0; lane < LANES; ++lane) result[lane] = from_float16(bits[lane]);
    return result;
}
TKV_INLINE Words load_short_bytes(const void* from) {
    return __builtin_convertvector(load<uint8_t __attribute__((vector_size(SHORT_LANES)))>(from), Words);
}
TKV_INLINE Shorts load_signed_bytes(const void* from) {
    return __builtin_convertvector(load<int8_t __attribute__((vector_size(SHORT_LANES)))>(from), Shorts);
}
TKV_INLINE Words byte_dots(Words bytes, Words small) {
    return (bytes & 255) * (small & 255) + (bytes >> 8) * (small >> 8);
}
TKV_INLINE Ints add_dots(Ints sums, Shorts left, Shorts right) {
    const auto even = [](Shorts pairs) { return Ints(Bits(pairs) << 16) >> 16; };
    return Ints(Bits(sums) + Bits(even(left) * even(right)) + Bits((Ints(left) >> 16) * (Ints(right) >> 16)));
}
TKV_INLINE Shorts times(Shorts left, Shorts right) {
    for (int lane = 0; lane < SHORT_LANES; ++lane) {
        left[lane] = static_cast<int16_t>((left[lane] * right[lane] + 0x4000) >> 15);
    }
    return left;
}

#endif

// Whether pairs of 16-bit integers multiply faster than floats. On Arm they do not.
#if defined(TKV_X86) || defined(TKV_LANES)
constexpr bool HAS_FAST_DOTS = true;
#else
constexpr bool HAS_FAST_DOTS = false;
#endif

// Tells the processor that this thread is waiting in a loop.
TKV_INLINE void relax() {
#if defined(TKV_X86)
    _mm_pause();
#elif defined(TKV_NEON_BUILD)
    __asm__ volatile("yield");
#endif
}

// While one exists, this thread rounds results that are too small for a normal float to 0. x86 is slow with them.
class FlushToZero {
#if defined(TKV_X86)
    unsigned before = _mm_getcsr();

public:
    FlushToZero() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
    ~FlushToZero() { _mm_setcsr(before); }
#endif
};

}  // namespace tkv
