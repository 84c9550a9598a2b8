# Each target sets up what it needs in .venv, from Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
# There is one worker a core, so BLAS needs no threads of its own. With worksteal, a worker takes a
# run of neighbouring tests, so a module's fixtures are seldom built twice.
WORKERS ?= logical
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test quick lint docs new-python

demo: .venv/has-package
	$(BIN)/dotime query "SELECT structure, avg(effect) FROM episodes ORDER BY 1" --suite demo
	$(BIN)/dotime evaluate demo --model VARX --model AR1 --model Mean --both-arms --format markdown

test: .venv/has-test
	$(PYTEST)

quick: .venv/has-test
	$(PYTEST) -m "not slow"

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails the build.
docs: .venv/has-docs
	$(BIN)/python -m manual.references
	$(BIN)/zensical build --strict --clean

# Checked before anything is made. An environment that is there decides, whatever PYTHON says.
IN_USE = $(or $(wildcard $(BIN)/python),$(PYTHON))
IS_NEW = $(shell $(IN_USE) -c 'import sys; print(sys.version_info >= (3, 11))' 2>/dev/null)
REMEDY = $(if $(wildcard $(BIN)/python),delete .venv and )name one, as in `make PYTHON=python3.12`

new-python:
	$(if $(filter True,$(IS_NEW)),,$(error dotime needs Python 3.11 or later, which $(IN_USE) is not; $(REMEDY)))

# An environment that uv made has no pip.
$(BIN)/pip: | new-python
	@if [ -e $(BIN)/python ]; then $(BIN)/python -m ensurepip --default-pip >/dev/null; \
	else $(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }; fi

.venv/has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@

.venv/has-docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@

# mypy reads the types of the optional packages too.
.venv/has-lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@
