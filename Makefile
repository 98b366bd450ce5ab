# Every target sets up what it needs in $(VENV). Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench

demo: $(VENV)/.has-examples
	$(BIN)/python examples/logistic_regression.py
	$(BIN)/python examples/lennard_jones.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

test-all: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --all

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
