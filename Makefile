PYTHON ?= python3.11
BIN := .venv/bin

export MLFLOW_DISABLE_TELEMETRY := true
export DO_NOT_TRACK := true
export MLFLOW_MODEL_CATALOG_URI :=

.PHONY: demo test quick oldest lint ui bench validity api

demo: .venv/installed
	$(BIN)/lightning-robust demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet -c constraints-oldest.txt -e ".[dev]"
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: .venv/installed
	$(BIN)/mlflow ui --backend-store-uri sqlite:///mlruns/mlflow.db $(ARGS)

bench: .venv/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

validity: .venv/installed
	$(BIN)/python -m tests.validity.report $(ARGS)

api: .venv/installed
	$(BIN)/python -m tests.public_api $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
