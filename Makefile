PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test sweep lint docs

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/circlepass run examples/bert.tflite -o build/bert.tflite --pass fuse_gelu

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not sweep"

sweep: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m sweep

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m tools.list_passes > docs/passes.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
