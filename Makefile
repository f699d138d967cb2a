PYTHON ?= $(firstword $(shell command -v python$(file < .python-version)) python3)
VENV ?= .venv
CONTAINER_VENV ?= .venv-container
BIN := $(abspath $(VENV))/bin
# The environment's Python if it exists, and otherwise the machine's, as in a cluster's container.
CURRENT_PYTHON = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
# Without bytecode, every command would compile torch again where PYTHONDONTWRITEBYTECODE is set.
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: setup quickstart test lint gpu-check container-check

setup: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt .python-version
	@$(CURRENT_PYTHON) tools/check_prerequisites.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --python $(BIN)/python --constraints constraints.txt --editable ".[dev]"
	touch $@

quickstart: setup
	$(BIN)/deepspeed --quiet --num_gpus 1 launch/pretrain.sh --config configs/tiny.yaml --run.dir runs/quickstart
	test -f runs/quickstart-export/config.json || $(BIN)/credal export runs/quickstart --out runs/quickstart-export
	$(BIN)/credal generate runs/quickstart-export --prompt "A class is" --max-new-tokens 60 --temperature 0.7 --seed 0

test: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PARTS selects some of: kernels parity training inference commands speed.
gpu-check:
	$(CURRENT_PYTHON) tools/gpu_check.py $(PARTS)

# gpu-check on a CPU, with the Python and torch of a GPU container.
container-check: $(CONTAINER_VENV)/.installed
	$(CONTAINER_VENV)/bin/python tools/gpu_check.py --cpu --log-directory runs/container-check $(PARTS)

# pyenv offers python3.12 only when that version is selected.
$(CONTAINER_VENV)/.installed: $(VENV)/.installed
	PYENV_VERSION=3.12 $(BIN)/uv venv --quiet --allow-existing --python 3.12 $(CONTAINER_VENV)
	$(INSTALL) --python $(CONTAINER_VENV)/bin/python --requirements setup.cfg --extra dev "torch==2.11.*"
	touch $@
