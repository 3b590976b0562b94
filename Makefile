PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs check-plugins check-kills

demo: .venv/installed
	$(BIN)/wsl run --data digits --q 0.5

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Regenerates docs/options.md and docs/api.md.
docs: .venv/installed
	$(BIN)/python docs/generate_reference.py

# Slower than the tests: `wsl plugin check` on every installed algorithm.
check-plugins: .venv/installed
	$(BIN)/wsl list algorithms --json | sed -n 's/^    "name": "\(.*\)",$$/\1/p' \
		| xargs -t -n 1 $(BIN)/wsl plugin check

check-kills: .venv/installed
	$(BIN)/python tests/kill_at_random.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
