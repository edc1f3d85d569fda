PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup check test extended lint lock

# Returns at once when .venv is up to date.
setup:
	@$(PYTHON) scripts/set_up.py

check: setup
	$(BIN)/vllm-parity check HuggingFaceTB/SmolVLM-256M-Instruct --size-factors 0.25,0.5,1

test: setup
	$(BIN)/pytest

extended: setup
	$(BIN)/pytest -m extended

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Keeps the pins that still fit. To move them: make lock UV_ARGS=--upgrade
lock: setup
	$(BIN)/python scripts/lock.py $(UV_ARGS)
