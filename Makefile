PYTHON ?= python3
BIN := .venv/bin
# Two files at a time, since importing and starting an engine keeps only one core busy. tests/conftest.py orders them.
IN_PAIRS := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup check quick test test-more extended gpu-check lint docs lock

# Returns at once when .venv is up to date.
setup:
	@$(PYTHON) scripts/set_up.py

check: setup
	$(BIN)/vllm-parity check HuggingFaceTB/SmolVLM-256M-Instruct --size-factors 0.25,0.5,1

# Every test that needs no engine and no browser.
quick: setup
	$(BIN)/pytest -n 2 -m 'not (engine or browser or more or extended or gpu or hub_model)'

test: setup
	$(BIN)/pytest $(IN_PAIRS)

test-more: setup
	$(BIN)/pytest $(IN_PAIRS) -m more

extended: setup
	$(BIN)/pytest -m extended

# For the first person with a GPU. Without one: make gpu-check ARGS=--short
gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes the pages that come from the code and from known.json.
docs: setup
	$(BIN)/python scripts/write_docs.py

# Keeps the pins that still fit. To move them: make lock UV_ARGS=--upgrade
lock: setup
	$(BIN)/python scripts/lock.py $(UV_ARGS)
