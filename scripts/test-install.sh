#!/bin/sh
# Installs the last commit outside the checkout, from a wheel and from a git URL, each into an empty environment.
# Each must be small, have no torch, have the whole chat page, and answer a question about a folder.
# llama.cpp is the wheel that the set-up built.
set -eu
cd "$(dirname "$0")/.."

MOST_MB=500
EXTRAS=serve,documents,search
checkout=$PWD
pip() { "$checkout/.venv/bin/python" -m pip --disable-pip-version-check --quiet "$@"; }
fail() { echo "$1" >&2; exit 1; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TIEREDKV_CACHE="$scratch/cache"  # the first install converts the default model, unless the hub has its GGUF

git clone --quiet "$checkout" source
pip wheel --no-deps --wheel-dir dist ./source
mkdir notes
echo "The ferry to Marrowgate leaves from pier 47." >notes/ferry.txt
echo "The bakery opens at six, and closes at noon." >notes/bakery.txt

check() {
    echo "Installing $2"
    "$checkout/.venv/bin/python" -m venv --without-pip "$1"
    pip --python "$1/bin/python" install --find-links "$checkout/.llama/wheel" --only-binary llama-cpp-python "$2"
    packages=$(echo "$1"/lib/python*/site-packages)
    [ ! -e "$packages/torch" ] && [ ! -e "$packages/transformers" ] || fail "It brought torch or transformers."
    size=$(($(du -sk "$1" | cut -f1) * 1024 / 1000000))
    echo "It takes $size MB."
    [ "$size" -lt $MOST_MB ] || fail "It must take under $MOST_MB MB."
    diff -r source/src/tieredkv/server/page/static "$packages/tieredkv/server/page/static"
    "$1/bin/python" -c 'import tieredkv.server.app'
    "$1/bin/tieredkv" run notes --skim --prompt "Which pier does the ferry to Marrowgate leave from?" \
        </dev/null >answer.txt 2>log.txt || fail "$(cat log.txt)"
    grep 47 answer.txt && grep 'sources: .*ferry.txt' log.txt || fail "A wrong answer: $(cat answer.txt log.txt)"
}

check from-wheel "$(echo dist/*.whl)[$EXTRAS]"
export SKBUILD_CMAKE_DEFINE=TIEREDKV_BUILDS=portable  # the wheel has tried the other builds of the core
check from-git "tieredkv[$EXTRAS] @ git+file://localhost$scratch/source"  # older pips need a host
