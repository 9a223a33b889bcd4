PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-models lint nano

install: .venv/installed

# PyPI's torch for Linux brings gigabytes of CUDA, so a machine without a GPU tries PyTorch's CPU build first.
TORCH ?= torch --index-url https://download.pytorch.org/whl/cpu
.venv/installed: pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	command -v nvidia-smi || $(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install -q $(TORCH) || true
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

demo: install
	$(BIN)/python train.py demo

test: install
	$(BIN)/pytest -m "not realmodel"

test-models: install
	$(BIN)/pytest -m realmodel

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs the ALFWorld games: opid data alfworld
nano: install
	$(BIN)/python -m opid.nano.blank warm_start
	$(BIN)/opid sft warm_start
	mkdir -p opid/nano/model
	cp runs/nano/warm_start/model/* opid/nano/model/
	rm opid/nano/model/opid.json
