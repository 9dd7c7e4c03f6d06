# Every target sets up what it needs in .venv. Only Python 3.11+ and make must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tested versions are those of Python 3.11. Other Pythons take only torch's from the file, and
# where that torch has no wheel, pip chooses them all.
TORCH := $(shell grep '^torch==' constraints.txt)
PINS = $$($(BIN)/python -m pip index versions torch 2>/dev/null | grep -qF '$(subst torch==,,$(TORCH))' && \
	$(BIN)/python -c 'import sys; print("$(TORCH)", "-c constraints.txt" * (sys.version_info[:2] == (3, 11)))')

.PHONY: demo course term test test-compiled test-course test-browser test-cuda test-ray envs lint docs benchmark

demo: $(VENV)/.with-core
	$(BIN)/batchers train a2c CartPole-v1

course: $(VENV)/.with-course
	$(BIN)/python -m batchers.tutorials course --exercises
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab course

term: $(VENV)/.with-teacher
	$(BIN)/python -m teacher term

test: $(VENV)/.with-test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n 2

test-compiled: $(VENV)/.with-test
	$(BIN)/pytest -n 2 -m "compiled and not ray"

test-course: $(VENV)/.with-test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n 2 -m course

test-browser: $(VENV)/.with-test docs
	$(BIN)/pytest -n 2 --dist loadfile -m browser tests/test_site.py tests/teacher

test-cuda: $(VENV)/.with-test
	$(BIN)/pytest -rs -m "not ray" tests/cuda tests/collection/test_devices.py

test-ray: $(VENV)/.with-test $(VENV)/.with-ray
	bash tests/backends/loopback.sh $(BIN)/pytest -m ray

envs: $(VENV)/.with-envs

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy and import-linter get the source as it is installed, with agents/ and tutorials/ inside batchers/.
	rm -rf build/typed && mkdir -p build/typed
	cp -R batchers teacher build/typed && cp -R agents tutorials build/typed/batchers
	$(BIN)/mypy
	cd build/typed && $(abspath $(BIN))/lint-imports --no-cache $(CURDIR)/pyproject.toml

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build

benchmark: $(VENV)/.with-benchmarks
	$(BIN)/python -m benchmarks.speed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml setup.py constraints.txt | $(BIN)/python
	@echo "Installing the $* packages into $(VENV). The first time, this takes a few minutes."
	@$(BIN)/python -m pip install --quiet $(PINS) -e ".$(if $(filter core,$*),,[$*])"
	touch $@
