PYTHON := python3
VENV := .venv
ARGS :=
BIN := $(VENV)/bin
ENV := $(VENV)/.installed
GAPSCOPE := $(BIN)/gapscope
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: help env demo test test-cuda smoke lint bench

help:: ## list the targets
	@grep -hE '^[a-z-]+::?.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 12

env: $(ENV) ## make the environment in .venv, which the other targets do by themselves

$(ENV): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
	{ echo "gapscope needs Python 3.11 to 3.13. Name one, as in: make PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[dev,bench]' cython
	@if command -v c++ >/dev/null; then \
	CYMINIBALL_CYTHONIZE=1 $(PIP) --no-build-isolation cyminiball || \
	echo "cyminiball did not build. Only its checks in the tests and in verify are skipped."; fi
	touch $@

demo: $(ENV) ## sweep label noise on the digits, certify the error, and set the gaps beside their bounds
	$(GAPSCOPE) run -m experiment=demo

# With the bytecode at hand, no process that a test starts has to compile gapscope.
# tests/conftest.py puts the longest files first, and xdist keeps that order.
test: $(ENV) ## run the tests (ARGS= goes to pytest)
	$(BIN)/python -m compileall -q analysis models pipeline
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile \
	--no-loadscope-reorder $(ARGS)

test-cuda: $(ENV) ## check the CUDA path, on a GPU if there is one and on a simulated one
	$(BIN)/pytest tests/pipeline/cuda $(ARGS)

# Each set gets an environment of its own from uv, which also finds or downloads its Python.
# "lowest-direct" takes each dependency at its floor in pyproject.toml.
SETS := oldest newest python3.13
SMOKE := build/smoke
UV := $(SMOKE)/uv/bin/uv
smoke: $(SETS:%=smoke-%) ## run the demo and verify on the oldest and newest dependencies, and on Python 3.13

smoke-%: $(UV)
	rm -rf $(SMOKE)/$*
	$(UV) venv --quiet --python $(if $(filter python%,$*),$(*:python%=%),3.11) $(SMOKE)/$*/env
	$(UV) pip install --quiet --python $(SMOKE)/$*/env --requirements pyproject.toml --editable . \
	--resolution $(if $(filter oldest,$*),lowest-direct,highest)
	$(UV) pip freeze --python $(SMOKE)/$*/env >$(SMOKE)/$*/versions.txt
	cd $(SMOKE)/$* && env/bin/gapscope run -m experiment=demo out=demo && env/bin/gapscope verify
	! grep ,failed, $(SMOKE)/$*/demo/tables/summary.csv
	rm -rf $(SMOKE)/$*/env
	@echo "The set $* passed. Its versions are in $(SMOKE)/$*/versions.txt."

$(UV):
	$(PYTHON) -m venv $(SMOKE)/uv
	$(SMOKE)/uv/bin/python -m pip install --quiet uv

# mypy and import-linter find the four source folders under their installed name through a link.
lint: $(ENV) ## run ruff on all code and mypy and import-linter on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../.. build/typing/gapscope
	MYPYPATH=build/typing $(BIN)/mypy -p gapscope.analysis -p gapscope.models -p gapscope.pipeline
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

bench: $(ENV) ## time gapscope against its baselines (ARGS=--help for the choices)
	$(BIN)/python -m benchmarks $(ARGS)

include figures.mk
