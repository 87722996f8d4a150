#!/bin/sh
# `setup.sh EXTRA` makes .venv and installs the package into it, editable, with that extra.
set -eu
cd "$(dirname "$0")/.."
. scripts/common.sh

CPU_TORCH='torch==2.13.0+cpu'
CPU_INDEX=https://download.pytorch.org/whl/cpu

# Compiling every module would take longer than all the rest, and few are ever imported.
install() { pip install --no-compile "$@"; }
has_gpu() { nvidia-smi -L >/dev/null 2>&1; }
has_torch() { pip show --quiet torch 2>/dev/null; }
has_llama() { pip show llama-cpp-python 2>/dev/null | grep -qx "Version: $LLAMA"; }

make_venv
fetch_llama

# The wheel is kept for test-install.sh.
if ! has_llama || ! ls .llama/wheel/*.whl >/dev/null 2>&1; then
    echo "Compiling llama.cpp for this processor. This takes a few minutes."
    build_llama .llama/wheel -DGGML_NATIVE=ON
    install --quiet --no-deps --force-reinstall .llama/wheel/*.whl
fi

# On Linux the default torch brings several GB of CUDA libraries. Elsewhere it does not.
if [ "$1" = dev ] && [ "$(uname -s)" = Linux ] && ! has_gpu && ! has_torch; then
    echo "No NVIDIA GPU found: installing the CPU build of torch."
    # A mirror that pip is configured with comes first. The next step brings torch's own dependencies.
    install --quiet --no-deps "$CPU_TORCH" 2>/dev/null || install --no-deps --index-url "$CPU_INDEX" "$CPU_TORCH"
fi

echo "Installing tieredkv and its dependencies into .venv. This takes a minute or two."
install --quiet --editable ".[$1]"
