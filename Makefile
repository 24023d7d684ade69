PYTHON ?= python3
BIN := .venv/bin

# CuPy must not be of a newer CUDA major version than the driver. No driver means cu12.
DRIVER_IS_CUDA_13 := $(shell $(PYTHON) -c 'from ctypes import *; version = c_int(); \
	CDLL("libcuda.so.1").cuDriverGetVersion(byref(version)); print(version.value >= 13000)' 2>/dev/null)
CUDA_EXTRA ?= $(if $(filter True,$(DRIVER_IS_CUDA_13)),cu13,cu12)

# It takes 9 GB, so it stands outside the checkout, where every clone finds it.
VLLM_VERSION ?= 0.24.0
VLLM_ENV ?= $(HOME)/.cache/mirgen/vllm-$(VLLM_VERSION)
VLLM_TESTS ?= -m 'not slow'
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(VLLM_ENV)

.PHONY: demo test test-slow test-vllm lint generate dev

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: dev
	$(BIN)/pytest -n auto --dist worksteal -m 'not slow'

test-slow: dev
	$(BIN)/pytest -n auto --dist worksteal -m slow

test-vllm: dev
	test -e $(VLLM_ENV)/bin/python || $(BIN)/uv venv --quiet --python $(BIN)/python $(VLLM_ENV)
	$(UV_INSTALL) vllm==$(VLLM_VERSION) $(if $(filter 0.24.%,$(VLLM_VERSION)),transformers==5.17.0) \
		pytest pytest-xdist --editable . ./tests/plugin/cpu_platform --reinstall-package vllm-cpu-platform
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 OMP_NUM_THREADS=1 \
		$(VLLM_ENV)/bin/pytest -n 2 tests/plugin $(VLLM_TESTS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy --strict mirgen mirgen_vllm.py $(wildcard examples benchmarks)

generate: .venv/installed
	$(BIN)/mirgen generate

dev: .venv/installed-dev

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[$(CUDA_EXTRA)]'
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[$(CUDA_EXTRA),dev]'
	@touch $@ .venv/installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "mirgen needs Python 3.11 or later; name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
