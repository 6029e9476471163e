# Each target makes the virtual environment that it needs, and reuses it until pyproject.toml changes.
PYTHON ?= python3
TORCH ?= torch==2.13.0
PYTEST = -m pytest -n auto --maxprocesses 4
BENCHMARKS = load networks checkpoints models disk_cache training files writes datasets appends sync emulator

.PHONY: demo test test-all test-oldest lint docs bench soak fuzz

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/demo.py "$$CHECKPOINT"

test: .venv/ready
	.venv/bin/python $(PYTEST)

test-all: .venv-all/ready
	.venv-all/bin/python $(PYTEST) -m "heavy or not heavy"

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/ready
	.venv/bin/mkdocs build --strict

bench: .venv-all/ready
	.venv-all/bin/python -m compileall -q tffs server
	for name in $(BENCHMARKS); do \
		.venv-all/bin/python -m benchmarks.$$name || exit; \
	done

soak: .venv/ready
	.venv/bin/python -m tests.soak --seconds 120

fuzz: .venv/ready
	.venv/bin/python -m tests.checkpoints.fuzz_formats --seconds 60
	.venv/bin/python -m tests.emulator.fuzz_requests --seconds 60

# Dependency groups need pip 25.1.
NEW_VENV = $(PYTHON) -m venv --clear $(@D) && $(@D)/bin/python -m pip install -q "pip>=25.1"
INSTALL = $(@D)/bin/python -m pip install -q

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(INSTALL) -e ".[emulator]"
	@touch $@

.venv/ready: pyproject.toml
	$(NEW_VENV)
	$(INSTALL) -e ".[emulator]" --group test --group lint --group docs
	@touch $@

.venv-oldest/ready: pyproject.toml
	$(NEW_VENV)
	$(INSTALL) -e ".[emulator]" --group test "fsspec==2025.3.0"
	@touch $@

.venv-all/ready: pyproject.toml
	$(NEW_VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) -e ".[emulator]" --group heavy
	@touch $@
