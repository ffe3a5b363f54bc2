PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# Without its CUDA dependencies, which building an engine does not need.
RTX := --no-deps tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings

.PHONY: demo test lint test-portable bench acceptance

demo: .venv/installed
	$(BIN)/deploykit export examples/best.pt --fp16-pconv

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile.jetson

# What JetPack 6 has: Python 3.10, numpy 1.26 and no PyTorch. It tests the wheel, and not the checkout.
PYTHON310 ?= python3.10
PORTABLE := .venv-portable/bin
test-portable:
	$(PYTHON310) -m venv --clear .venv-portable
	rm -rf dist build/lib
	$(PORTABLE)/pip wheel --quiet --no-deps --wheel-dir dist .
	$(PORTABLE)/pip install --quiet -r requirements/portable.txt -r requirements/container.txt pytest
	$(PORTABLE)/pip install --quiet $(RTX) dist/*.whl
	$(PORTABLE)/pytest --noconftest tests/portable

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks compare

acceptance: .venv/installed-bench
	$(BIN)/python -m benchmarks $(SECTIONS)

.venv/installed: pyproject.toml $(wildcard requirements/*)
	test -d .venv || $(PYTHON) -m venv .venv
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
