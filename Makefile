PYTHON ?= python3
BIN := .venv/bin
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test bench gpu-check lint format build wheel wheel-check

demo: build
	$(BIN)/python examples/demo.py

# Workers share the cores, so their idle threads must not spin.
test: export OMP_WAIT_POLICY := PASSIVE
test: build
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(SUITES)

# Uses what $(PYTHON) already has, and no network. DEVICE=cpu rehearses it without a GPU.
DEVICE := cuda
GPU_TESTS := $(if $(filter cpu,$(DEVICE)),tests/gpu -m "not needs_cuda",-m "needs_cuda and not pretrained")
gpu-check: export PATH := $(SYSTEM_PATH)
gpu-check: export PYHOOKEXT_REQUIRE_CUDA := 1
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	PYHOOKEXT_CUDA=1 $(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pyhookext doctor
	$(PYTHON) -m pytest -q -rs --durations=5 $(GPU_TESTS) $(ARGS); tested=$$?; \
	  $(PYTHON) -m benchmarks.gpu $(DEVICE) && exit $$tested

# These two keep their own environments in .venv-wheel. PYTHON may be a bare version, as in 3.12.
wheel:
	python3 build_support/make_wheel.py $(PYTHON)

wheel-check:
	python3 build_support/check_wheel.py $(ARGS)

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
