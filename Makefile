PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# A file's tests share their worker processes, so they stay together.
TWO_AT_ONCE := --numprocesses 2 --dist loadfile --no-loadscope-reorder
DEMO := $(BIN)/isotrain train --model sentence-transformers/all-MiniLM-L6-v2 --exact \
	--train-data examples/data/tickets.csv --eval-fraction 0.25 --eval-steps 12 \
	--epochs 6 --global-batch-size 16

# A GPU machine may have its own torch and no network. So if there is no .venv yet and $(PYTHON)
# has the libraries, test-gpu and bench use it as it is.
HAS_LIBRARIES := import importlib.util as u; \
	print("yes" * all(map(u.find_spec, "torch transformers peft pydantic pytest".split())))
AS_IT_IS := $(if $(wildcard $(INSTALLED))$(DATA),,$(shell $(PYTHON) -c '$(HAS_LIBRARIES)'))
GPU_SETUP := $(if $(AS_IT_IS),,setup)
GPU_PYTHON := $(if $(AS_IT_IS),PYTHONPATH="$(CURDIR)/src:$$PYTHONPATH" $(PYTHON),$(BIN)/python)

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

test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m pytest -m "" tests/gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(GPU_SETUP)
	$(if $(DATA),$(BIN)/python -m pip install --quiet --constraint constraints.txt trl)
	$(GPU_PYTHON) -m benchmarks.speed --device $(or $(DEVICE),cpu) $(if $(DATA),--data "$(DATA)") \
		$(if $(ROUNDS),--rounds $(ROUNDS)) $(ROWS)
