# Every target first sets up .venv, if need be. Choose the interpreter with `make demo PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
SMALL := .venv/.small
READY := .venv/.ready
VLLM_READY := .venv-vllm/.ready
CORE := src/tieredkv/native/core-portable.so
LLAMA := .llama/source/PKG-INFO
PYTEST := $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

SERVER_TESTS := tests/server tests/collection
# They run real models, compilers, training, benchmarks or whole processes.
SLOW_TESTS := tests/hf/test_pretrained.py tests/hf/test_compiled.py $(wildcard tests/kernels/test_gpu*.py) \
	tests/engine/test_gradients.py tests/train tests/experiments $(wildcard tests/test_*benchmark*.py) \
	tests/stream/test_peak_memory.py tests/cli/test_chat.py

# The set-up compiles no module, so without bytecode every process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup core wheel lint gpu
.PHONY: test test-server test-slow test-core test-page test-offload test-llama test-oldest test-quantised test-install test-vllm

# It installs no torch, and none of the tools for development.
demo: $(SMALL) $(CORE)
	@$(BIN)/python examples/demo.py

test: $(READY) $(CORE)
	$(PYTEST) $(addprefix --ignore=,$(SERVER_TESTS) $(SLOW_TESTS))

test-server: $(READY) $(CORE)
	$(PYTEST) $(SERVER_TESTS)

test-slow: $(READY) $(CORE)
	$(PYTEST) $(SLOW_TESTS)

setup: $(READY)

# The set-up builds the C++ core too. This builds it again after a change, or with BUILDS=avx2 only some of its builds.
core:
	PATH="$(abspath $(BIN)):$$PATH" sh -c 'cmake -B build/core -DCMAKE_BUILD_TYPE=Release --log-level=WARNING && \
		cmake --build build/core --parallel 2 $(addprefix --target core-,$(BUILDS))'

wheel:
	PYTHON="$(PYTHON)" sh scripts/wheel.sh

# It needs clang-format and clang-tidy.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	sh scripts/lint-core.sh

# It needs Chromium or Chrome, on PATH or named in CHROMIUM.
test-page: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/page

# The C++ core under sanitisers, and its Arm build under an emulator. It needs g++-aarch64-linux-gnu and qemu-user.
test-core: $(READY) $(CORE)
	sh scripts/test-core.sh

# It takes llama.cpp's GPU, or else builds its RPC back end.
test-offload: $(READY) $(CORE)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/offload

# After a change to the pin of llama-cpp-python in pyproject.toml. The set-up fetches and compiles that version.
test-llama: test-offload
	$(PYTEST) tests/gguf

test-oldest: $(READY)
	sh scripts/test-oldest.sh

test-quantised: $(READY)
	sh scripts/test-quantised.sh

test-install: $(READY)
	sh scripts/test-install.sh

test-vllm: $(VLLM_READY)
	OMP_NUM_THREADS=1 .venv-vllm/bin/python -m pytest --numprocesses 2 --dist worksteal tests/vllm

# It sets nothing up, since a machine with a GPU may have no network.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu.py

$(SMALL): pyproject.toml scripts/setup.sh $(LLAMA)
	PYTHON="$(PYTHON)" sh scripts/setup.sh search
	@touch $@

$(READY): pyproject.toml scripts/setup.sh $(LLAMA)
	PYTHON="$(PYTHON)" sh scripts/setup.sh dev
	@touch $@ $(SMALL)

$(CORE): CMakeLists.txt $(wildcard csrc/*) | $(SMALL)
	@[ -f $@ ] && [ -z "$$(find $^ -newer $@)" ] || $(MAKE) core

$(VLLM_READY): $(READY) scripts/setup-vllm.sh
	sh scripts/setup-vllm.sh
	@touch $@

# The set-up unpacks it, so it runs again if .llama is deleted.
$(LLAMA):
