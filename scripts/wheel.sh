#!/bin/sh
# Builds wheels of tieredkv and llama-cpp-python in dist, for other machines that have this system and no compiler.
set -eu
cd "$(dirname "$0")/.."
. scripts/common.sh

make_venv
fetch_llama

# OpenMP's library comes with a compiler, so llama.cpp uses its own threads.
options="-DGGML_NATIVE=OFF -DGGML_OPENMP=OFF"
[ "$(uname -m)" != x86_64 ] || options="$options -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
echo "Compiling llama.cpp for no particular processor. This takes a few minutes."
build_llama dist "$options"
pip wheel --quiet --no-deps --wheel-dir dist .
echo "Copy dist to another machine, and there run: pip install dist/*.whl"
