#!/bin/sh
# Makes .venv-vllm, in which vLLM's CUDA wheel runs on a CPU. It is laid over .venv, which lends torch and tieredkv.
set -eu
cd "$(dirname "$0")/.."

VLLM=$(sed -n 's/^vllm = .*vllm==\([0-9.]*\).*/\1/p' pyproject.toml)
# What only a GPU needs, and what serves in another version than vLLM asks for.
LEFT_OUT='^(torch|numba|nvidia-|nvtx|flashinfer|apache-tvm|tilelang|quack|tokenspeed|humming|PyNv|fastsafetensors|instanttensor|opencv)'

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { .venv-vllm/bin/python -m pip install --disable-pip-version-check --quiet --no-compile --no-warn-conflicts "$@"; }

echo "Installing vLLM $VLLM into .venv-vllm. This takes a few minutes."
rm -rf .venv-vllm
.venv/bin/python -m venv --without-pip .venv-vllm
echo "import site; site.addsitedir('$(packages .venv)')" > "$(packages .venv-vllm)/lent.pth"
install --no-deps "vllm==$VLLM"
.venv-vllm/bin/python -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' |
    grep -Ev "$LEFT_OUT|extra ==" > .venv-vllm/requirements.txt
install --requirement .venv-vllm/requirements.txt numba
install --no-deps --editable tests/vllm/rig
