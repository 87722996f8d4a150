#!/bin/sh
# Makes .venv and installs the package into it, editable, with the tools for development.
set -eu
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
CPU_TORCH='torch==2.13.0+cpu'
CPU_INDEX=https://download.pytorch.org/whl/cpu
LLAMA=$(sed -n 's/^gguf = .*llama-cpp-python==\([0-9.]*\).*/\1/p' pyproject.toml)

# Compiling every module would take longer than all the rest, and few are ever imported.
install() { .venv/bin/python -m pip install --disable-pip-version-check --no-compile "$@"; }
has_gpu() { nvidia-smi -L >/dev/null 2>&1; }
has_torch() { .venv/bin/python -m pip show --quiet torch 2>/dev/null; }
has_llama() { .venv/bin/python -m pip show llama-cpp-python 2>/dev/null | grep -qx "Version: $LLAMA"; }
has_compiler() { { ${CXX:-c++} --version || g++ --version || clang++ --version; } >/dev/null 2>&1; }

has_llama || has_compiler || {
    echo "The set-up compiles llama.cpp, and found no C++ compiler. Install one, as in: apt install g++" >&2
    exit 1
}

if [ ! -x .venv/bin/pip ]; then
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "tieredkv needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12" >&2
        exit 1
    }
    "$PYTHON" -m venv .venv
fi

# On Linux the default torch brings several GB of CUDA libraries. Elsewhere it does not.
if [ "$(uname -s)" = Linux ] && ! has_gpu && ! has_torch; then
    echo "No NVIDIA GPU found: installing the CPU build of torch."
    # A mirror that pip is configured with comes first. The next step brings torch's own dependencies.
    install --quiet --no-deps "$CPU_TORCH" 2>/dev/null || install --no-deps --index-url "$CPU_INDEX" "$CPU_TORCH"
fi

# The source package of llama-cpp-python holds llama.cpp, with the converter and the vocabularies that the tests use.
if ! grep -qsx "Version: $LLAMA" .llama/source/PKG-INFO; then
    echo "Fetching llama.cpp into .llama/source."
    rm -rf .llama/source .llama/download
    mkdir -p .llama/download/source
    .venv/bin/python -m pip download --disable-pip-version-check --quiet --no-deps --no-binary llama-cpp-python \
        --dest .llama/download "llama-cpp-python==$LLAMA"
    tar xzf .llama/download/*.tar.gz -C .llama/download/source --strip-components=1 --no-same-owner
    mv .llama/download/source .llama/source
    rm -r .llama/download
fi

# pip keeps no wheel that it builds from a folder, so it cannot bring back one made for another processor.
if ! has_llama; then
    echo "Compiling llama.cpp for this processor. This takes a few minutes."
    # Nothing loads this library, which is over a third of the files to compile, and no option turns it off.
    sed -i.orig 's/LLAMA_BUILD_COMMON ON/LLAMA_BUILD_COMMON OFF/' .llama/source/CMakeLists.txt
    export CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF ${CMAKE_ARGS:-}"
    install --quiet --no-deps ./.llama/source
fi

echo "Installing tieredkv and its dependencies into .venv. This takes a minute or two."
install --quiet --editable '.[dev]'
