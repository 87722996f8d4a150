# The C++ core. It is built once for each instruction set, and src/tieredkv/native loads the fastest that can run.
cmake_minimum_required(VERSION 3.21)
project(tieredkv LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
    message(FATAL_ERROR "tieredkv needs GCC or Clang, for their vector types. On Windows set CXX=clang++")
endif()

set(builds portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND builds avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    list(APPEND builds neon)
endif()
set(TIEREDKV_BUILDS "${builds}" CACHE STRING "The instruction sets to build for")
set(TIEREDKV_OUTPUT ${PROJECT_SOURCE_DIR}/src/tieredkv/native CACHE PATH "Where the libraries go, outside a wheel")

set(avx2_options -DTKV_AVX2_BUILD -mavx2 -mfma -mf16c -mbmi2)
set(avx512_options -DTKV_AVX512_BUILD -mavx2 -mfma -mf16c -mbmi2 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)  # GCC 12 warns about its own AVX-512 headers
    list(APPEND avx512_options -Wno-maybe-uninitialized -Wno-uninitialized)
endif()
set(neon_options -DTKV_NEON_BUILD -Wno-psabi)
set(wide_options -DTKV_LANES=16 -Wno-psabi)  # for tests: AVX-512's widths, on any processor

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
find_package(Threads REQUIRED)
foreach(build IN LISTS TIEREDKV_BUILDS)
    add_library(core-${build} MODULE ${sources})
    set_target_properties(core-${build} PROPERTIES PREFIX "" SUFFIX .so CXX_VISIBILITY_PRESET hidden)
    target_compile_features(core-${build} PRIVATE cxx_std_20)
    # Not -ffast-math, under which a NaN could become a bad index.
    target_compile_options(core-${build} PRIVATE
        -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-trapping-math -fno-strict-aliasing ${${build}_options})
    # GCC would reorder sums of integers, and run out of registers.
    target_compile_options(core-${build} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc>)
    target_link_libraries(core-${build} PRIVATE Threads::Threads)
    if(SKBUILD_STATE STREQUAL wheel)
        install(TARGETS core-${build} DESTINATION tieredkv/native)
    else()  # for an editable install
        set_target_properties(core-${build} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TIEREDKV_OUTPUT})
    endif()
endforeach()
