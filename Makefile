# `make demo` and `make test` need only Python 3.11 or newer.
# For another torch build:  make install TORCH_INDEX=https://download.pytorch.org/whl/cu126
PYTHON ?= python3
TORCH ?= torch torchvision
TORCH_INDEX ?=
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(TORCH)
	$(BIN)/pip install -e .
	touch $@

.venv/installed-tools: .venv/installed
	$(BIN)/pip install -e '.[test,lint]'
	touch $@

demo: install
	$(BIN)/detector train --data demo --backbone resnet18 --epochs 10 --out runs/demo
	$(BIN)/detector evaluate runs/demo
	@echo
	@echo "Open runs/demo/report.html, or see the curves with: $(BIN)/tensorboard --logdir runs"

# The Slurm and Ray tests mostly wait, so three processes suit two cores.
test: .venv/installed-tools
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(PYTEST)

lint: .venv/installed-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
