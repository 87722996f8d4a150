#!/bin/sh
# Makes .venv and installs the package into it, editable, with the tools for development.
set -eu
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
CPU_TORCH='torch==2.13.0+cpu'
CPU_INDEX=https://download.pytorch.org/whl/cpu

# Compiling every module would take longer than all the rest, and few are ever imported.
install() { .venv/bin/python -m pip install --disable-pip-version-check --no-compile "$@"; }
has_gpu() { nvidia-smi -L >/dev/null 2>&1; }
has_torch() { .venv/bin/python -m pip show --quiet torch 2>/dev/null; }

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

echo "Installing tieredkv and its dependencies into .venv. This takes a minute or two."
install --quiet --editable '.[dev]'
