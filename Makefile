PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
BENCH := runs/bench-$(shell date +%Y%m%d-%H%M%S)
# Two at a time, as most tests use one core or wait for processes to start. Idle OpenMP threads must then not spin.
PYTEST_IN_PAIRS := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: bench gpu-suite test test-slow lint install
.NOTPARALLEL:

bench: install
	$(BIN)/python -m ignite_bench fp32 --output $(BENCH)/1-fp32.json
	$(BIN)/python -m ignite_bench amp --output $(BENCH)/2-amp.json
	$(BIN)/python -m ignite_bench compare $(BENCH)

# Each part runs whatever became of the others, as time on a GPU is dear.
gpu-suite: install
	failed=0; \
	$(BIN)/python benchmarks/gpu_suite.py --output benchmarks/results/gpu.json || failed=1; \
	$(BIN)/python benchmarks/tables.py || failed=1; \
	$(BIN)/python -m pytest -m gpu && exit $$failed

test: install
	$(BIN)/python -m pytest -m "alone and not slow"
	$(PYTEST_IN_PAIRS) -m "not alone and not slow"

test-slow: install
	$(PYTEST_IN_PAIRS) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[all,dev]"
	touch $@
