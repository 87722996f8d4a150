# What setup.sh and wheel.sh share. They run in the root of the checkout.

LLAMA=$(sed -n 's/.*"llama-cpp-python==\([0-9.]*\)".*/\1/p' pyproject.toml)

pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }
fail() { echo "$1" >&2; exit 1; }

make_venv() {
    { ${CXX:-c++} --version || g++ --version || clang++ --version; } >/dev/null 2>&1 ||
        fail "tieredkv and llama.cpp are compiled, and there is no C++ compiler. Install one, as in: apt install g++"
    [ ! -x .venv/bin/pip ] || return 0
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "tieredkv needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12"
    "${PYTHON:-python3}" -m venv .venv
}

# The source package of llama-cpp-python holds llama.cpp, with the converter and the vocabularies that the tests use.
fetch_llama() {
    ! grep -qsx "Version: $LLAMA" .llama/source/PKG-INFO || return 0
    echo "Fetching llama.cpp into .llama/source."
    rm -rf .llama/source .llama/download
    mkdir -p .llama/download/source
    pip download --quiet --no-deps --no-binary llama-cpp-python --dest .llama/download "llama-cpp-python==$LLAMA"
    tar xzf .llama/download/*.tar.gz -C .llama/download/source --strip-components=1 --no-same-owner
    # Nothing loads this library, which is over a third of the files to compile, and no option turns it off.
    sed -i.orig 's/LLAMA_BUILD_COMMON ON/LLAMA_BUILD_COMMON OFF/' .llama/download/source/CMakeLists.txt
    mv .llama/download/source .llama/source
    rm -r .llama/download
}

# build_llama FOLDER CMAKE_OPTIONS puts a wheel of llama-cpp-python in FOLDER.
# pip keeps no wheel that it builds from a folder, so it cannot bring back one made for another processor.
build_llama() {
    rm -f "$1"/llama_cpp_python-*.whl
    CMAKE_ARGS="-DLLAVA_BUILD=OFF $2 ${CMAKE_ARGS:-}" pip wheel --quiet --no-deps --wheel-dir "$1" ./.llama/source
}
