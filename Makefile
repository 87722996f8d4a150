# Every target first sets up .venv, if need be. Choose the interpreter with `make demo PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
SMALL := .venv/.small
READY := .venv/.ready
VLLM_READY := .venv-vllm/.ready
LLAMA := .llama/source/PKG-INFO

# The set-up compiles no module, so without bytecode every process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test setup wheel lint test-page test-oldest test-quantised test-install test-vllm gpu

# It installs no torch, and none of the tools for development.
demo: $(SMALL)
	@$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

setup: $(READY)

wheel:
	PYTHON="$(PYTHON)" sh scripts/wheel.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It needs Chromium or Chrome, on PATH or named in CHROMIUM.
test-page: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/page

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

$(VLLM_READY): $(READY) scripts/setup-vllm.sh
	sh scripts/setup-vllm.sh
	@touch $@

# The set-up unpacks it, so it runs again if .llama is deleted.
$(LLAMA):
