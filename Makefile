PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_TORCH := 2.11.0

.PHONY: test test-oldest lint format demo bench

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed 's/^torch==.*/torch==$(OLDEST_TORCH)/' constraints.txt > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/constraints.txt -r requirements-dev.txt
	.venv-oldest/bin/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

demo: $(VENV)/.demo
	$(BIN)/surefoot demo

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[demo]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -r requirements-dev.txt
	touch $@
