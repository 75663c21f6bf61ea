# Every target installs what it needs into .venv. Only Python 3.11 or later is required.
PYTHON ?= python3
BIN := .venv/bin

# $(call install,FOLDER) is `pip install` in that environment. --group needs pip 25.1, and an
# environment that uv made has no pip.
install = $(1)/bin/python -m ensurepip > /dev/null && \
	$(1)/bin/python -m pip install --quiet "pip>=25.1" && $(1)/bin/python -m pip install --quiet

.PHONY: example test test-slow test-oldest test-cupy cupy-oldest cupy-newest crosscheck lint typecheck docs benchmark

example: .venv/.examples
	$(BIN)/python examples/rbm_cd.py $(ARGS)

test: .venv/.test
	$(BIN)/pytest

test-slow: .venv/.test .venv/.cluster .venv/.installers
	$(BIN)/pytest -m slow

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	$(call install,.venv-oldest) --editable . --group test "numpy==2.0.0"
	.venv-oldest/bin/pytest

# The real CuPy with no card, which needs Linux and g++: see docs/gpu.md.
test-cupy:
	$(MAKE) --jobs 2 --output-sync cupy-oldest cupy-newest

cupy-oldest:
	$(PYTHON) -m venv .venv-$@
	$(call install,.venv-$@) --editable . --group test "cupy-cuda12x==14.0.0" \
		"cuda-toolkit[cudart,nvrtc]==12.*"
	.venv-$@/bin/python benchmarks/card.py --no-card --out build/$@ || (cat build/$@/stage-*.md; false)
	.venv-$@/bin/pytest --no-card -m gpu

# The headline runs after the manual's install line and nothing else.
cupy-newest:
	$(PYTHON) -m venv .venv-$@
	rm -rf build/lib && .venv-$@/bin/pip install --quiet ".[cuda12]"
	.venv-$@/bin/python -m tests.nocard --nvrtc examples/rbm_cd.py --device gpu --out build/$@
	$(call install,.venv-$@) --group test
	.venv-$@/bin/pytest --no-card -m gpu

crosscheck: .venv/.test .venv/.crosscheck
	$(BIN)/pytest tests/crosscheck

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the move of optim/ and models/ into the package, so it checks a copy.
typecheck: .venv/.lint .venv/.examples
	rm -rf build/typecheck/minigrad build/typecheck/examples && mkdir -p build/typecheck
	cp -r minigrad examples tests/typed_program.py build/typecheck && cp -r optim models build/typecheck/minigrad
	cd build/typecheck && ../../$(BIN)/mypy --config-file ../../pyproject.toml minigrad examples/*.py typed_program.py

docs: .venv/.docs
	rm -rf build/docs && mkdir -p build/docs
	cp -r minigrad build/docs && cp -r optim models build/docs/minigrad
	$(BIN)/mkdocs build --strict

benchmark: .venv/.benchmark
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.examples: pyproject.toml | $(BIN)/python
	$(call install,.venv) --editable ".[examples]"
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(call install,.venv) --editable . --group $*
	touch $@
