#!/bin/sh
# Builds llama.cpp for this processor in .llama, for benchmarks/speed.py. Needs cmake and a C++ compiler.
# The source package of llama-cpp-python holds llama.cpp, its bindings and its GGUF writer. JOBS compilers run at once.
set -eu
cd "$(dirname "$0")/.."

version=0.3.38 # benchmarks/speed_llama.py relies on this version's layout of a saved sequence
archive=.llama/llama_cpp_python-$version.tar.gz
[ -f "$archive" ] || .venv/bin/python -m pip download --disable-pip-version-check --quiet --no-deps \
    --no-binary llama-cpp-python --dest .llama "llama-cpp-python==$version"
mkdir -p .llama/source
tar xzf "$archive" -C .llama/source --strip-components=1
: >.llama/source/llama_cpp/__init__.py # leaves the low-level bindings, which need no other package

cmake -S .llama/source/vendor/llama.cpp -B .llama/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_TOOLS=OFF \
    -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF
cmake --build .llama/build --target llama --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}"
