# Each target sets up what it needs in .venv, from Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

demo: .venv/has-package
	$(BIN)/dotime query "SELECT structure, avg(effect) FROM episodes ORDER BY 1" --suite demo
	$(BIN)/dotime evaluate demo --model VARX --model AR1 --model Mean --format markdown

test: .venv/has-test
	$(BIN)/python -m pytest

quick: .venv/has-test
	$(BIN)/python -m pytest -m "not slow"

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@

# mypy reads the types of the optional packages too.
.venv/has-lint: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@
