# Each target makes the virtual environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3

.PHONY: demo test stress lint packages ports versions

demo: .venv-demo/installed
	.venv-demo/bin/python -m poolkit demo

test: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist worksteal

# STRESS takes the options that `make stress STRESS=--help` lists.
stress: .venv/installed
	PYTHONPATH=tests .venv/bin/python -m stress $(STRESS)

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

packages:
	PYTHON="$(PYTHON)" bash .ci/check-packages

# docs/testing.md says what these two need, and lists their variables.
ports: .venv-demo/installed
	PYTHON="$(PYTHON)" bash tools/ports/run.sh
	PYTHON=.venv-demo/bin/python bash tools/ports/languages.sh

versions:
	PYTHON="$(PYTHON)" bash tools/versions/run.sh

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo

# pip compiles bytecode on one core. Some packages hold files that are for another Python.
.venv/installed .venv-demo/installed: pyproject.toml
	test -x $(@D)/bin/pip || "$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile --editable ".[$(EXTRA)]"
	$(@D)/bin/python -m compileall -qq -j 0 $(@D)/lib src || true
	touch $@
