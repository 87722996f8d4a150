#!/bin/sh
# Makes .venv-peers for benchmarks/peers.py: kvpress pins an older transformers. torch is borrowed from .venv.
set -eu
cd "$(dirname "$0")/.."

site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -m venv --without-pip .venv-peers
.venv/bin/python -c "$site_packages" >"$(.venv-peers/bin/python -c "$site_packages")/borrowed.pth"
DISABLE_CUDA=1 .venv-peers/bin/python -m pip install --disable-pip-version-check --quiet --no-compile \
    --no-warn-conflicts kvpress==0.5.5 hqq 'kernels<0.11'  # the newer one in .venv breaks the older transformers
