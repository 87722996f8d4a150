#!/bin/sh
# Checks that `tieredkv run` works outside the checkout, installed from a wheel and from a git URL, and that the
# chat page is whole. Both hold the last commit. Dependencies are borrowed from .venv.
set -eu
cd "$(dirname "$0")/.."

checkout=$PWD
python=$checkout/.venv/bin/python
site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -c 'from pydoc_data.topics import topics; print(ascii(topics["specialnames"][:4000]))' >text.txt

check() {
    echo "Installing from $2"
    "$python" -m venv --without-pip "$1"
    "$python" -m pip --python "$1/bin/python" install --disable-pip-version-check --quiet --no-deps "$2"
    # A folder named in a .pth file comes after the environment's own, and its editable installs are not followed.
    "$python" -c "$site_packages" >"$("$1/bin/python" -c "$site_packages")/borrowed.pth"
    "$1/bin/python" -c 'import sys, tieredkv; assert tieredkv.__file__.startswith(sys.prefix), tieredkv.__file__'
    diff -r source/src/tieredkv/server/page/static "$("$1/bin/python" -c "$site_packages")/tieredkv/server/page/static"
    "$1/bin/tieredkv" run text.txt --model EleutherAI/pythia-70m --memory adaptive:budget=256 --max-new-tokens 8 >"$1.txt"
    grep . "$1.txt"
}

check from-wheel dist/*.whl
check from-git "git+file://$scratch/source"
