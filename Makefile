PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/.train
	$(BIN)/python -m fastmmd_train digits --preset tiny --out runs/demo --overwrite

test: .venv/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# Installs nothing: it uses the torch of .venv if there is one, and else that of $(PYTHON).
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m bench.gpu_check $(STAGES) $(if $(DATA),--data $(DATA)) $(if $(LIMIT),--seconds $(LIMIT))

# One stamp for each installed extra.
.venv/.%: setup.py $(wildcard fastmmd/_engine/cpu/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[$*]'
	touch $@
