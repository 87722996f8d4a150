#!/bin/sh
# Runs the tests of quantised weights. Their libraries are laid over .venv, since in it they would slow every import.
set -eu
cd "$(dirname "$0")/.."

overlay=$(mktemp -d)
trap 'rm -rf "$overlay"' EXIT

.venv/bin/python -m pip install --disable-pip-version-check --quiet --no-compile --no-deps --target "$overlay" \
    bitsandbytes==0.51.0 torchao==0.18.0
export PYTHONPATH="$overlay" OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
.venv/bin/python -c "import bitsandbytes, torchao" 2>/dev/null  # or the tests would be skipped
.venv/bin/python -m pytest tests/hf/test_quantised_weights.py
