PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# Tests often wait for a cluster, a subprocess or a kernel's compilation, so two cores need three processes.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

QUICK_TESTS := tests/runtime tests/kernels tests/tables tests/test_conventions.py tests/test_format_v1.py \
	tests/engine/test_stages.py tests/linalg/test_operators.py tests/linalg/test_linear_systems.py tests/io/test_files.py \
	tests/graph/test_edges.py tests/factors/test_vsp.py tests/hierarchy/test_result.py tests/spca/test_cardinality.py

.PHONY: demo test test-quick test-bytecode lint benchmark

demo: $(INSTALLED)
	$(BIN)/distfactor demo

test: $(READY)
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) $(QUICK_TESTS)

# Compiles the bytecode that the tests import once, instead of in each process. `make test` reports any error.
test-bytecode: $(READY)
	-$(BIN)/pytest --collect-only > /dev/null

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python -m tests.benchmarks $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable .
	touch $@

$(READY): $(INSTALLED)
	$(INSTALL) --editable ".[dev]"
	touch $@
