// What this processor offers. Python asks the portable build, and then loads the fastest that can run.
#include "tieredkv.h"

#ifdef __x86_64__
#include <cpuid.h>

int64_t tkv_features(void) {
    // These also ask whether the system saves the registers.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    // Older compilers have no names for the rest.
    unsigned first[4] = {}, second[4] = {};
    __get_cpuid_count(7, 0, &first[0], &first[1], &first[2], &first[3]);
    __get_cpuid_count(7, 1, &second[0], &second[1], &second[2], &second[3]);
    const bool bfloat16 = (second[0] >> 5 & 1) != 0 || (first[3] >> 22 & 1) != 0;  // AVX512-BF16, AMX-BF16
    const bool float16 = (first[3] >> 23 & 1) != 0 || (second[0] >> 21 & 1) != 0;  // AVX512-FP16, AMX-FP16
    return (avx2 ? TKV_AVX2 : 0) | (avx2 && avx512 ? TKV_AVX512 : 0) | (bfloat16 ? TKV_BFLOAT16_PRODUCTS : 0) |
           (float16 ? TKV_FLOAT16_PRODUCTS : 0);
}
#else
int64_t tkv_features(void) { return 0; }
#endif
