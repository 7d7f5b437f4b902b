# `make train`, `make test` and `make bench` set up .venv first. ARGS goes to the command:
#   make train ARGS="--name demo --channel rician"
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: train test test-long lint bench install

train: install
	$(BIN)/python cli.py train $(ARGS)

# The workers fill the cores, so BLAS threads would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 \
	--dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -m "not long" $(ARGS)

test-long: install
	$(PYTEST) -m long $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

install: .venv/.installed

.venv/.installed: setup.cfg pyproject.toml .python-version
	@command -v $(PYTHON) >/dev/null || { echo "e2e-keras needs $(PYTHON); give its path with: make PYTHON=..." >&2; exit 1; }
	test -x $(BIN)/pip -a "$$($(BIN)/python --version)" = "$$($(PYTHON) --version)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
