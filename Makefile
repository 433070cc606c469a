# Every target sets up the virtual environment that it needs. PYTHON picks the interpreter, and VENV the folder.
PYTHON ?= python3
VENV ?= .venv
# `CONSTRAINTS=`, with a new VENV, installs the newest of everything. ALSO has further requirements.
CONSTRAINTS ?= constraints/pinned.txt
ALSO ?=
BIN := $(VENV)/bin
KERNELS := $(wildcard sdjax/kernels/native/src/*.cc)
NATIVE := $(KERNELS) $(wildcard sdjax/kernels/native/src/*.h sdjax/kernels/native/src/handlers/*)
STANDALONE := tests/native/standalone.cc
CLANG_FORMAT := $(BIN)/clang-format --style=file:sdjax/kernels/native/src/.clang-format
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-data test-full test-versions test-lowest test-jax011 test-install test-models test-tensorflow test-java test-arm gpu fuzz lint format generate docs notebooks bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(PYTEST) $(ARGS)

# The tests that need a download, a notebook's kernel or the corpus. Without the corpus, its tests skip.
test-data: $(VENV)/.test
	$(PYTEST) -m "corpus or download or notebook" $(ARGS)

test-full: $(VENV)/.test
	$(PYTEST) --full $(ARGS)
	$(PYTEST) --full --no-optimize tests/importers $(ARGS)
	SDJAX_NATIVE=off $(PYTEST) $(ARGS)

# The lowest versions that pyproject.toml allows, and the jax between those that Python 3.11 and 3.12 get.
test-versions: test-lowest test-jax011

test-lowest:
	$(MAKE) test VENV=$(VENV)-lowest CONSTRAINTS=constraints/lowest.txt

test-jax011:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "jax 0.11 needs Python 3.12 or later: make PYTHON=...")'
	$(MAKE) test VENV=$(VENV)-jax011 ALSO="jax==0.11.0 jaxlib==0.11.0"

test-install: $(VENV)/.dev
	$(BIN)/python tools/check_install.py

# PyTorch and TensorFlow get environments of their own, so that all other tests run without them.
test-models:
	$(MAKE) VENV=$(VENV)-torch $(VENV)-torch/.test-torch
	$(VENV)-torch/bin/python tools/export_torch_models.py
	$(VENV)-torch/bin/python tools/export_detectors.py
	$(VENV)-torch/bin/python -m pytest -m "large or torch" $(ARGS)

test-tensorflow:
	$(MAKE) VENV=$(VENV)-tensorflow $(VENV)-tensorflow/.test-tensorflow
	$(VENV)-tensorflow/bin/python -m pytest -m tensorflow $(ARGS)

test-java: $(VENV)/.test
	$(BIN)/python -m pytest -m java --full $(ARGS)

# The portable kernels on an emulated Arm CPU. On Debian it needs the packages g++-aarch64-linux-gnu and qemu-user.
test-arm:
	@mkdir -p build
	aarch64-linux-gnu-g++ -std=c++17 -O2 -ffp-contract=fast -fno-math-errno -pthread -static -Wall -Wextra \
		-I sdjax/kernels/native/src $(STANDALONE) $(KERNELS) -o build/test-arm
	qemu-aarch64 build/test-arm

gpu: $(VENV)/.test
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

fuzz: $(VENV)/.test
	$(BIN)/python -m tools.fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(CLANG_FORMAT) --dry-run --Werror $(NATIVE) $(STANDALONE)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(CLANG_FORMAT) -i $(NATIVE) $(STANDALONE)

generate: $(VENV)/.demo
	$(BIN)/python tools/generate.py

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

notebooks: $(VENV)/.notebooks
	$(BIN)/python -m tools.notebooks $(ARGS)

# PyTorch and TensorFlow are peers here. Any environment can run `python -m benchmarks`, which skips the peers that it lacks.
bench:
	$(MAKE) VENV=$(VENV)-torch $(VENV)-torch/.test-torch
	$(MAKE) VENV=$(VENV)-tensorflow $(VENV)-tensorflow/.test-tensorflow
	@# OpenVINO runs without the telemetry package that it asks for.
	$(VENV)-torch/bin/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --no-deps openvino
	$(VENV)-torch/bin/python tools/export_torch_models.py
	$(VENV)-torch/bin/python -m benchmarks --tensorflow $(VENV)-tensorflow/bin/python $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sdjax needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# The extras that another one includes need no install of their own. An install compiles the native kernels.
WITHIN_test := demo
WITHIN_dev := demo docs test
$(addprefix $(VENV)/.,demo docs notebooks test dev test-torch test-tensorflow): $(VENV)/.%: pyproject.toml $(CONSTRAINTS) $(NATIVE) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --editable ".[$*]" $(ALSO)
	@touch $@ $(addprefix $(VENV)/.,$(WITHIN_$*))
