PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO_MODEL := sentence-transformers/all-MiniLM-L6-v2

.PHONY: setup demo test test-full lint

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	rm -rf runs/demo
	$(BIN)/isotrain train --model $(DEMO_MODEL) --train-data examples/data/tickets.csv \
		--eval-fraction 0.25 --epochs 6 --global-batch-size 16 --workers 2 --output-dir runs/demo
	$(BIN)/isotrain predict runs/demo --data examples/data/new_tickets.txt

test: setup
	$(BIN)/pytest

test-full: setup
	$(BIN)/pytest -m "full or not full" --timeout 1800

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
