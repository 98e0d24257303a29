PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# Installing compiles nothing, so Python must keep what it compiles, or every process compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint quick-tests test-slow bench gpu-check

demo: .venv/.runtime
	$(BIN)/actstore demo

# Side by side, since the linters use only one core.
test: .venv/.dev
	$(MAKE) --jobs 2 lint quick-tests

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick-tests: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so that it needs no network: it takes the Python that has CUDA, such as PYTHON=.venv/bin/python.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/.runtime
