PYTHON ?= python3
BIN := .venv/bin
SUITE ?= large
TEST_OPTIONS ?=

# Compiling all of PyTorch at installation takes over a minute, so modules are compiled and kept as they are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test bench lint

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 $(TEST_OPTIONS)

bench: .venv/installed
	$(BIN)/gemmsmith bench $(SUITE)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
