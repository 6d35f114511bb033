PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as 'torch==2.11.0 triton==3.6.0'.
PINS ?=
OUT ?= out
BIN := $(VENV)/bin

.PHONY: setup test test-kernels test-full lint sweep bench gpu-check gpu-tune gpu-wheels

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(PINS)
	# The tests use only the first one's routing functions, as an oracle, and the second one's model.
	$(BIN)/python -m pip install --quiet --no-deps megatron-core torchtitan==0.2.2 torchdata
	touch $@

PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup

test: setup
	$(PYTEST) -m 'not exhaustive' $(ARGS)

# The kernels' PTX in the emulator, and checks of their machine code.
COMPILED := --compiled tests/compiled tests/kernels/test_tiles.py tests/ops/test_routed_padding.py

test-kernels: setup
	$(PYTEST) -m 'not exhaustive' $(COMPILED)

# The whole matrix. Run it, on both stacks, before merging a change to the kernels or the ops.
test-full: setup
	$(PYTEST) $(ARGS)
	$(PYTEST) $(COMPILED) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

sweep: setup
	$(BIN)/python -m train.sweep --out $(OUT)/sweep $(ARGS)

bench: setup
	$(BIN)/python -m capmoe bench --out $(OUT)/bench.json $(ARGS)

# These need no network and no `make setup`: they use the virtual environment only if there is one.
ANY_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_CHECK = $(ANY_PYTHON) -m scripts.gpu_check $(OUT) $(if $(TINY),--tiny) \
  $(if $(LIMIT),--limit $(LIMIT)) $(if $(FROM),--earlier $(FROM))

gpu-check:
	$(GPU_CHECK) $(if $(STAGES),--stages $(STAGES))

gpu-tune: FROM ?= $(wildcard $(OUT)/gpu-check.tar.gz)
gpu-tune:
	$(GPU_CHECK) --stages tune bench sanitize

# For a machine that has torch and no network. `make gpu-check` installs only those that it lacks.
gpu-wheels:
	rm -rf .wheels
	$(ANY_PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .wheels \
	  liger-kernel gguf einops rich markdown-it-py mdurl pygments tqdm \
	  pytest pluggy iniconfig pytest-xdist execnet hypothesis sortedcontainers
