#!/bin/sh
# Tests the C++ core under the address and undefined-behaviour sanitisers, and its build for Arm under an emulator.
# It runs on x86-64 Linux, and needs Debian's g++-aarch64-linux-gnu and qemu-user. Its arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

# Each build is one translation unit, which compiles several times sooner.
build() {
    folder="$PWD/build/$1" compiler=$2 builds=$3 flags="$4 -Werror"
    cmake -B "$folder" --log-level=WARNING -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_FLAGS="$flags" \
        -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DTIEREDKV_BUILDS="$builds" -DTIEREDKV_OUTPUT="$folder"
    cmake --build "$folder" --parallel 2
    $compiler -std=c++20 $flags -pthread tests/core/driver.cpp -o "$folder/driver" -ldl
}

build sanitised g++ "avx2;wide" "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
build arm aarch64-linux-gnu-g++ neon -O2
OMP_NUM_THREADS=1 python -m pytest --numprocesses 2 --dist worksteal tests/core "$@"
