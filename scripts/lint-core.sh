#!/bin/sh
# Checks the C++ with clang-format and clang-tidy.
set -eu
cd "$(dirname "$0")/.."

clang-format --dry-run --Werror csrc/* tests/core/*.cpp

# As one translation unit, so that the headers are read once. The analyser follows the includes of a file of this name.
mkdir -p build
for source in csrc/*.cpp; do echo "#include \"../$source\"  // NOLINT"; done >build/UnifiedSource.cpp
# The portable forms, at AVX2's width. A deep analysis takes minutes.
clang-tidy --quiet build/UnifiedSource.cpp -- -std=c++20 -DTKV_LANES=8 -Wall -Wextra -Wno-psabi \
    -Xclang -analyzer-config -Xclang mode=shallow,max-nodes=10000
