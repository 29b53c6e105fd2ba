PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
BENCHMARKS ?= speed_table neighbours speed lora_speed scale cluster overheads loading predicting reports defaults validation trees studies

.PHONY: demo test test-conformance test-slow lint docs bench

demo: $(READY)
	$(BIN)/fedsim run scenarios/noniid.yaml

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# `make test` has the whole suite for one strategy of each kind. This runs it for all the others.
test-conformance: $(READY)
	$(BIN)/pytest -m slow -n auto --maxprocesses 4 --dist worksteal tests/strategies/test_built_in.py

test-slow: $(READY)
	$(BIN)/pytest -m slow -n auto --maxprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fedsim
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

# A script fails if it misses a target, which is no reason to leave out the others.
bench: $(READY) .peers/for-pfl .peers/for-fedjax
	@missed=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedsim needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Each peer goes in a folder of its own, because its pins conflict with ours.
.peers/for-pfl: | $(READY)
	$(BIN)/python -m pip install --target $@ --no-deps pfl==0.6.0 dp-accounting prv-accountant absl-py dm-tree \
		attrs wrapt mpmath multiprocess dill

.peers/for-fedjax: | $(READY)
	$(BIN)/python -m pip install --target $@.partial --upgrade jax==0.10.2 optax dm-haiku frozendict msgpack
	$(BIN)/python -m pip install --target $@.partial --upgrade --no-deps fedjax==0.0.17
	mv $@.partial $@
