# ARGS goes to the command: make table1 ARGS="seed=0 experiment=quick"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TABLES := $(addprefix table,1 2 3 4 5 6 7 8 9 10 11)

# With Digits-LT's default config, cross-entropy is already above 90%. This one leaves it near 80% on validation.
DIGITS_SWEEP := dataset=digitslt dataset.imbalance_factor=100 transform.size=8 loss=ce,bsce augmentation=none,cmo seed=0,1,2
DIGITS_RUNS := runs/first-run
DIGITS_TABLE_OPTIONS := --layout paper --baseline augmentation=none --split test
DIGITS_REPORT := runs/report.html

.PHONY: run install test lint bench gpu-check $(TABLES) table-later

run: $(INSTALLED)
	$(BIN)/python -m cmo_bench -m $(DIGITS_SWEEP) out=$(DIGITS_RUNS) --jobs 2 $(DIGITS_TABLE_OPTIONS) $(ARGS)
	$(BIN)/python -m cmo_bench report $(DIGITS_RUNS) $(DIGITS_TABLE_OPTIONS) --format html > $(DIGITS_REPORT)
	@echo "Report: $(DIGITS_REPORT)"

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python scripts/benchmark.py $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/python scripts/gpu_check.py $(ARGS)

$(TABLES): table%: $(INSTALLED)
	@$(BIN)/python $(wildcard scripts/table$*_*.py scripts/table0$*_*.py) $(ARGS)

table-later: $(INSTALLED)
	@$(BIN)/python scripts/table_later.py $(ARGS)
