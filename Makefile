# ONNX Runtime, which the tests need, has no build yet for a later Python than .python-version.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow lint

install: .venv/installed

.venv:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(BIN)/everlearn: | .venv
	$(BIN)/python -m pip install --quiet --editable .

demo: $(BIN)/everlearn
	$(BIN)/everlearn demo

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
