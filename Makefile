# The tests need Ray, which has no build for Python 3.15 yet.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test test-demo lint docs setup

demo: setup
	$(BIN)/tooltune run quickstart

test: setup .venv/.test-extras
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m 'not demo' --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-demo: setup
	$(BIN)/pytest -m demo

lint: .venv/.test-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.packages
	$(BIN)/python scripts/recipe_reference.py > docs/recipe.md

setup: .venv/.packages .venv/.runtimes

.venv/.packages: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "tooltune needs Python 3.14 or newer: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/.runtimes: .venv/.packages
	$(BIN)/tooltune install-runtimes
	touch $@

# Tests compare with BFCL's checker, which needs none of that package's many dependencies.
.venv/.test-extras: .venv/.packages
	$(BIN)/pip install --quiet --constraint constraints.txt 'ray[serve]'
	$(BIN)/pip install --quiet --no-deps bfcl-eval==2026.3.23
	touch $@
