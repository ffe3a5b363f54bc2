# ONNX Runtime and TensorRT have no build for a later Python yet.
VERSION := $(shell cat .python-version)
# pyenv's shim runs only a version that is selected. Without pyenv, the variable does nothing.
PYTHON ?= PYENV_VERSION=$(VERSION) python$(VERSION)
NO_PYTHON := deploykit needs Python $(VERSION), which was not found. Install it with `pyenv install $(VERSION)`, with \
	`uv python install $(VERSION)` or from python.org, or name it with `make PYTHON=/path/to/python`.
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# Without its CUDA dependencies, which building an engine does not need.
RTX := --no-deps tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings

.PHONY: demo test lint test-portable bench acceptance

demo: .venv/installed
	$(BIN)/deploykit export examples/best.pt --fp16-pconv

# Each process gets one OpenMP thread, since a waiting one would hold the other's core.
# The file that is left out is run by test-portable.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/portable/test_without_torch.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile.jetson

# As on a board: the documented install, with JetPack 6's pip and setuptools. It tests the package, and not the checkout.
PYTHON310 ?= PYENV_VERSION=3.10 python3.10
PORTABLE := .venv-portable/bin
test-portable:
	sh tests/portable/jetpack_python.sh "$$($(PYTHON310) -c 'import sys; print(sys.base_prefix)')" build/jetpack-python
	rm -rf .venv-portable build/checkout
	mkdir build/checkout
	cp -r deploykit requirements install-jetson.sh pyproject.toml LICENSE README.md build/checkout
	PATH="$(CURDIR)/build/jetpack-python/bin:$$PATH" sh build/checkout/install-jetson.sh .venv-portable
	$(PORTABLE)/pip install --quiet pytest
	$(PORTABLE)/pip install --quiet $(RTX)
	$(PORTABLE)/pytest --noconftest tests/portable

# The tests of RTSP and of the C++ example need these programs and libraries, and are skipped without them.
build/tools:
	micromamba create -y -q -p "$(CURDIR)/$@" -c conda-forge actionlint mediamtx nlohmann_json 'onnxruntime-cpp=*=*cpu'

docs/signature.schema.json: deploykit/core/signature.py deploykit/core/choices.py
	$(BIN)/python -c 'import json, deploykit.core.signature as s; print(json.dumps(s.Signature.model_json_schema(), indent=1))' >$@

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks compare

acceptance: .venv/installed-bench
	$(BIN)/python -m benchmarks $(SECTIONS)

.venv/installed: pyproject.toml .python-version $(wildcard requirements/*)
	@$(PYTHON) --version 2>/dev/null || { echo '$(NO_PYTHON)' >&2; exit 1; }
	@# An environment that another Python made is replaced.
	test "$$($(BIN)/python --version 2>/dev/null)" = "$$($(PYTHON) --version)" || $(PYTHON) -m venv --clear .venv
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable ".[dev]"
	@# Ultralytics brings the OpenCV that needs a display, and writes it over ours.
	$(PIP) --force-reinstall --no-deps opencv-python-headless
	@# Only for its schema of config.pbtxt. Its own pins would replace our packages.
	$(PIP) --no-deps tritonclient
	@# There are no such wheels for macOS or Arm, where the tests that need them are skipped.
	-$(PIP) $(RTX)
	touch $@

.venv/installed-bench: .venv/installed-dev
	$(PIP) --editable ".[bench]"
	$(PYTHON) -m venv .venv-modelopt
	.venv-modelopt/bin/pip install --quiet "nvidia-modelopt[onnx]"
	touch $@
