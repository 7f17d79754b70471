PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
VLLM_VENV ?= .venv-vllm
BRIDGE_VENV ?= .venv-bridge
SGLANG_VENV ?= .venv-sglang
BENCH_VENV ?= .venv-bench
LOWEST_VENV ?= .venv-lowest
LOWEST_BIN := $(abspath $(LOWEST_VENV))/bin
WHEEL_VENV ?= .venv-wheel
BUILD_TOOLS := "setuptools>=69" "setuptools-scm>=8" wheel pybind11 ninja
NATIVE := $(wildcard csrc/*.* csrc/*/*.h csrc/*/*.cpp csrc/*/*.cu csrc/*/*.cuh)
CXX_FILES := $(filter-out %.py,$(NATIVE)) $(wildcard tests/emulator/*.h tests/emulator/*.cpp)

# The other tests take their answers from newer frameworks.
ON_LOWEST := lazy kernels/test_ops.py transforms/test_lora.py \
	$(patsubst %,api/test_%.py,cli embedding hub loading object_storage register reloads stubs transformers_models vllm_plugin) \
	$(patsubst %,formats/test_%.py,megatron megatron_bridge meta nanotron rtp_llm vllm)
NOT_ON_LOWEST := not (bitsandbytes or hrm_text or imports_no_torch or share_a_job or address_raises)

export PATH := $(BIN):$(PATH)

.PHONY: demo test test-fast test-vllm observe-vllm test-vllm-zoo test-llama test-zoo test-serve test-sglang test-bridge test-clouds test-lowest lint format tables bench wheel setup clean

demo: setup
	$(BIN)/python benchmarks/demo.py

test: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Without downloads, the emulator or large models.
test-fast: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow and not hub"

# The real vLLM, in its own environment. `append` makes the tests import the fastconv that is installed there.
# Each file patches vLLM in its own way, so each gets a process.
test-vllm: $(VLLM_VENV)/.installed
	PATH="$(abspath $(VLLM_VENV))/bin:$$PATH" FASTCONV_CUDA=0 pip install -q --no-build-isolation .
	for checks in tests/consumers/vllm_oracle/check_*.py; do \
		$(VLLM_VENV)/bin/pytest -q --import-mode=append $$checks || exit; \
	done

# The real Megatron-Bridge, in its own environment.
test-bridge: $(BRIDGE_VENV)/.installed
	$(BRIDGE_VENV)/bin/python -m pytest -q tests/consumers/bridge/check_bridge.py

# The real SGLang, in its own environment: its loaders, and then a server.
test-sglang: $(SGLANG_VENV)/.installed setup
	PATH="$(abspath $(SGLANG_VENV))/bin:$$PATH" FASTCONV_CUDA=0 pip install -q --no-build-isolation .
	for checks in tests/consumers/sglang_oracle/check_*.py; do \
		$(SGLANG_VENV)/bin/pytest -q --import-mode=append $$checks || exit; \
	done

# Records how vLLM builds each architecture. Run it when the pinned vLLM changes.
observe-vllm: $(VLLM_VENV)/.installed setup
	$(VLLM_VENV)/bin/python -m tests.consumers.vllm_zoo.observe

# Checks that record, and has vLLM load a quantized model of each architecture.
test-vllm-zoo: $(VLLM_VENV)/.installed setup
	$(VLLM_VENV)/bin/python -m tests.consumers.vllm_zoo.observe --check
	$(VLLM_VENV)/bin/python -m tests.consumers.vllm_zoo

# Every causal and image-text model type in transformers, through every kind of job.
test-zoo: setup
	$(BIN)/python -m tests.zoo

# A real server: whichever `vllm` is on PATH, which needs fastconv installed beside it.
test-serve: setup
	$(BIN)/python -m pytest -q tests/consumers/check_serve.py

# The real llama.cpp, whose programs must be on PATH. docs/gguf.md says how to get them.
test-llama: setup
	$(BIN)/python -m pytest -q tests/consumers/llama_cpp/check_*.py

# az:// and gs:// on emulators, whose programs must be on PATH. docs/testing.md says how to get them.
test-clouds: setup
	$(BIN)/pip install -q azure-storage-blob
	$(BIN)/python -m pytest -q tests/consumers/check_clouds.py

# The oldest dependencies that pyproject.toml allows. Run it with the oldest Python too: PYTHON=python3.10.
# It leaves the clone, so that commands import the installed package.
test-lowest:
	$(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_BIN)/pip install -q uv $(BUILD_TOOLS) pytest "moto[s3]" flask flask-cors
	$(LOWEST_BIN)/uv pip install -q -p $(LOWEST_VENV) --upgrade --resolution lowest-direct --extra remote -r pyproject.toml
	PATH="$(LOWEST_BIN):$$PATH" FASTCONV_CUDA=0 pip install -q --no-build-isolation --no-deps .
	cd tests && $(LOWEST_BIN)/pytest -q --import-mode=append -m "not slow and not hub" -k "$(NOT_ON_LOWEST)" $(ON_LOWEST)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: setup
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The manual's tables of families and formats, from the code.
tables: setup
	$(BIN)/python -m tests.doc_tables

# Everything, with every peer, in their own environment.
bench: $(BENCH_VENV)/.installed
	PATH="$(abspath $(BENCH_VENV))/bin:$$PATH" pip install -q --no-build-isolation ".[plot,remote]"
	$(BENCH_VENV)/bin/fastconv bench --full --plot build/bench.png $(BENCH_FLAGS)

# A manylinux wheel in dist/, which then has to run the README's first example in an empty environment.
wheel: setup
	rm -rf build/wheel build/lib.* dist/*.whl
	$(BIN)/pip install -q auditwheel patchelf
	$(BIN)/pip wheel -q --no-build-isolation --no-deps --wheel-dir build/wheel .
	$(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl
	$(PYTHON) -m venv --clear $(WHEEL_VENV)
	$(WHEEL_VENV)/bin/pip install -q --only-binary :all: torch==2.13.0 dist/*.whl
	tests/check_wheel.sh $(WHEEL_VENV)

setup: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build tools live in the environment, so that rebuilding compiles only what changed.
$(VENV)/.installed: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q $(BUILD_TOOLS)
	$(BIN)/pip install -q --no-build-isolation -e ".[dev]"
	touch $@

# Without their dependencies, which are several gigabytes of CUDA libraries.
$(VLLM_VENV)/.installed: tests/consumers/vllm_oracle/requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install -q --no-warn-conflicts $(BUILD_TOOLS) -r $<
	$(VLLM_VENV)/bin/pip install -q --no-deps vllm==0.35.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1
	touch $@

# It adds to the main environment, and its own megatron-core comes first.
$(BRIDGE_VENV)/.installed: tests/consumers/bridge/requirements.txt $(VENV)/.installed
	$(BIN)/python -m venv $(BRIDGE_VENV)
	$(BRIDGE_VENV)/bin/pip install -q --no-deps --ignore-requires-python -r $<
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(BRIDGE_VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	touch $@

$(SGLANG_VENV)/.installed: tests/consumers/sglang_oracle/requirements.txt
	$(PYTHON) -m venv $(SGLANG_VENV)
	$(SGLANG_VENV)/bin/pip install -q --no-warn-conflicts $(BUILD_TOOLS) -r $<
	$(SGLANG_VENV)/bin/pip install -q --no-deps sglang==0.5.23 xgrammar==0.2.7 apache-tvm-ffi==0.1.11
	touch $@

$(BENCH_VENV)/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q $(BUILD_TOOLS) -r $<
	if command -v nvidia-smi >/dev/null; then $(BENCH_VENV)/bin/pip install -q instanttensor; fi
	touch $@

clean:
	rm -rf build dist fastconv/*.so $(VENV)/.installed
