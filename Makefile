PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs benchmarks

demo: .venv/with-core
	$(BIN)/ergode simulate examples/double_well.toml --to 10 --points 51 --paths 1000000 --seed 1 --plot demo.png
	@echo "The figure is in demo.png."

test: .venv/with-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/with-dev
	$(BIN)/mkdocs build --strict
	@echo "The manual is in site/index.html."

benchmarks: .venv/with-benchmarks
	$(BIN)/python -m benchmarks --write

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
