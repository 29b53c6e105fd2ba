PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow lint bench

demo: $(READY)
	$(BIN)/fedsim run scenarios/noniid.yaml

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -m slow -n auto --maxprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fedsim
	$(BIN)/lint-imports

bench: $(READY) .peers/for-pfl .peers/for-fedjax
	$(BIN)/python benchmarks/speed_table.py
	$(BIN)/python benchmarks/neighbours.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/lora_speed.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/predicting.py
	$(BIN)/python benchmarks/reports.py
	$(BIN)/python benchmarks/defaults.py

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
