PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test bench lint format build

demo: build
	$(BIN)/python examples/demo.py

test: build
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(SUITES)

lint: .venv/requirements
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/requirements
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

build: .venv/built

.venv/requirements: requirements/dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

.venv/built: .venv/requirements setup.py pyproject.toml $(wildcard build_support/*.py) $(filter csrc/%,$(NATIVE))
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
