# Every target sets up what it needs in .venv. Only Python 3.11 or later is required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example test test-slow lint typecheck

example: $(VENV)/.examples
	$(BIN)/python examples/rbm_cd.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n auto -m slow

lint:
	ruff check .
	ruff format --check .

# mypy cannot follow the move of optim/ and models/ into the package, so it checks a copy.
typecheck:
	rm -rf build/typecheck/minigrad build/typecheck/examples && mkdir -p build/typecheck
	cp -r minigrad examples build/typecheck && cp -r optim models build/typecheck/minigrad
	cd build/typecheck && PYTHONPATH= mypy --config-file ../../pyproject.toml minigrad examples/*.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
