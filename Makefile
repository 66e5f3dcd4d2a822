PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# A file's tests share their worker processes, so they stay together.
TWO_AT_ONCE := --numprocesses 2 --dist loadfile --no-loadscope-reorder
DEMO := $(BIN)/isotrain train --model sentence-transformers/all-MiniLM-L6-v2 --exact \
	--train-data examples/data/tickets.csv --eval-fraction 0.25 --eval-steps 12 \
	--epochs 6 --global-batch-size 16

.PHONY: setup demo test test-slow test-full test-gpu lint bench

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	rm -rf runs/demo runs/demo-alone
	$(DEMO) --workers 2 --output-dir runs/demo
	$(BIN)/isotrain predict runs/demo --data examples/data/new_tickets.txt
	$(DEMO) --workers 1 --output-dir runs/demo-alone --quiet > /dev/null
	$(BIN)/isotrain compare runs/demo runs/demo-alone

test: setup
	$(BIN)/pytest $(TWO_AT_ONCE) -m "not slow and not full"

test-slow: setup
	$(BIN)/pytest $(TWO_AT_ONCE) -m "slow and not full" --timeout 900

test-full: setup
	$(BIN)/pytest $(TWO_AT_ONCE) -m "full or not full" --timeout 1800

test-gpu: setup
	$(BIN)/pytest -m "" tests/gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	@test -n "$(DATA)" || { echo "Run: make bench DATA=FOLDER (see docs/performance.md)"; exit 2; }
	$(BIN)/python -m pip install --quiet --constraint constraints.txt trl
	$(BIN)/python -m benchmarks.speed --data "$(DATA)" --device $(or $(DEVICE),cpu) \
		--rounds $(or $(ROUNDS),3) $(ROWS)
