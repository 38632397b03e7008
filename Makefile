# Each target installs what it needs. docs/development.md describes them.

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PACKAGES := g++ cmake ninja-build python3-dev python3-venv libhwy-dev libzstd-dev libxxhash-dev \
	nlohmann-json3-dev libcli11-dev libfmt-dev libcurl4-openssl-dev libboost-dev \
	libgtest-dev libgmock-dev librapidcheck-dev libboost-context-dev
CLANG_PACKAGES := clang clang-format clang-tidy libclang-rt-dev
CXX_FILES = $(shell find include src cli python tests benchmarks examples -name '*.cc' -o -name '*.h')
LIBRARY_FILES := CMakeLists.txt pyproject.toml \
	$(shell find cmake include src cli python/bindings python/CMakeLists.txt tests/emulator)
ENGINES := build/engines
OLDEST_VLLM := build/oldest-vllm
SGLANG := build/sglang
MODELS := build/models
TRAINERS := build/trainers
TRAINERS_PYTHON ?= 3.12
CHAIN := build/chains/pretrained
LONG_CHAIN := build/chains/long
KIT := build/gpu-kit
DIST ?= dist
WHEEL_BUILD = build/python-$(WHEEL_PYTHON)
SEEDS ?= 10000
FUZZ_SECONDS ?= 600
# Containers often set it, and each process of the tests would then compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo study wheel check test test-gpu gpu-kit test-gpu-kit \
	test-install test-engines test-vllm test-sglang test-models test-trainers test-aarch64 bench bench-pause \
	bench-requests bench-sharding bench-split bench-spans bench-fp8 bench-link bench-fan-out lint format sanitize simulate soak fuzz clean packages \
	clang-packages
.NOTPARALLEL:

setup: .venv/.sparsesync

demo: setup .venv/.demo
	$(BIN)/python examples/grpo/demo.py $(if $(MODEL),--model "$$MODEL")

study: setup .venv/.demo
	$(BIN)/python examples/grpo/study.py --plot build/study.png \
		$(if $(MODEL),--model "$$MODEL" --steps 30)

# From the objects that setup has built, unless WHEEL_PYTHON names another Python.
wheel: $(if $(WHEEL_PYTHON),$(WHEEL_BUILD)/.wheel,setup .venv/.wheel)
	$(if $(WHEEL_PYTHON),$(WHEEL_BUILD)/bin,$(BIN))/python tools/make_wheel.py \
		$(if $(WHEEL_PYTHON),$(WHEEL_BUILD)/objects,build/release) "$(DIST)"

# PYENV_VERSION makes pyenv's python3.12 answer, where that is the only one.
build/python-%/.wheel: pyproject.toml | $(BIN)/uv
	test -d $(@D) || PYENV_VERSION=$* $(BIN)/uv venv --quiet --python $* $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --group build --group wheel pip
	@touch $@

check: setup .venv/.test
	cmake --build build/release --target sparsesync_tests sparsesync_simulator sparsesync_main
	build/release/tests/sparsesync_tests --gtest_brief=1
	SPARSESYNC_SEEDS=30 build/release/tests/sparsesync_simulator --gtest_brief=1
	$(BIN)/pytest --quiet -rsfE -m "not (slow or soak or gpu or from_scratch)"

test: setup .venv/.test
	@tools/install_services $(CURDIR)/build/services
	cmake --build build/release --target sparsesync_tests sparsesync_simulator sparsesync_main
	build/release/tests/sparsesync_tests --gtest_brief=1
	build/release/tests/sparsesync_simulator --gtest_brief=1
	$(BIN)/python tools/plant_faults.py build/release --only "background version"
	$(BIN)/pytest --quiet -rsfE

test-gpu: setup .venv/.test
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU.")'
	$(BIN)/pytest --quiet -m gpu
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/tracking.py --device cuda
	$(BIN)/python benchmarks/pause.py --device cuda

gpu-kit: build/python-3.12/.wheel
	tools/gpu_kit/make build/python-3.12 $(KIT)

# With no network, and no more packages than the kit may count on.
test-gpu-kit: gpu-kit
	$(BIN)/uv venv --quiet --allow-existing --python build/python-3.12/bin/python $(KIT)-host
	$(BIN)/uv pip install --quiet --python $(KIT)-host/bin/python --group gpu-host
	PATH="$(CURDIR)/$(KIT)-host/bin:$$PATH" unshare --map-root-user --net $(KIT)/run --emulated \
		--report $(KIT)-report.txt

test-install: setup .venv/.test
	@tools/install_packages git
	$(BIN)/pytest --quiet -m from_scratch

test-engines: test-vllm test-sglang

test-vllm: wheel $(ENGINES)/.engines $(OLDEST_VLLM)/.engines
	$(BIN)/uv pip install --quiet --python $(ENGINES)/bin/python --reinstall build/release/wheel/*.whl
	$(ENGINES)/bin/pytest --quiet -rsfE tests/engines --ignore-glob '*sglang*'
	$(BIN)/uv pip install --quiet --python $(OLDEST_VLLM)/bin/python --reinstall build/release/wheel/*.whl
	$(OLDEST_VLLM)/bin/pytest --quiet -rsfE tests/engines/test_vllm_models.py \
		tests/engines/test_vllm_replicas.py

test-sglang: wheel $(SGLANG)/.engines
	$(BIN)/uv pip install --quiet --python $(SGLANG)/bin/python --no-deps sglang==1.0.1
	$(BIN)/uv pip install --quiet --python $(SGLANG)/bin/python --no-deps --reinstall build/release/wheel/*.whl
	$(SGLANG)/bin/pytest --quiet -rsfE tests/engines/test_sglang_*.py

test-models: wheel $(MODELS)/.models
	$(BIN)/uv pip install --quiet --python $(MODELS)/bin/python --reinstall build/release/wheel/*.whl
	$(MODELS)/bin/pytest --quiet -s -rsfE tests/models

# Megatron-Bridge's and SGLang's own lists of packages are full of CUDA kernels.
test-trainers: $(TRAINERS)/.trainers | packages
	$(BIN)/uv pip install --quiet --python $(TRAINERS)/bin/python --no-deps megatron-bridge==0.8.0 \
		sglang==0.5.12
	$(BIN)/uv pip install --quiet --python $(TRAINERS)/bin/python --no-deps sglang==0.5.15 \
		--target $(TRAINERS)/sglang-0.5.15
	$(BIN)/uv pip install --quiet --python $(TRAINERS)/bin/python --no-deps megatron-core==0.18.2 \
		--target $(TRAINERS)/megatron-0.18
	$(BIN)/uv pip install --quiet --python $(TRAINERS)/bin/python --no-build-isolation \
		--reinstall-package sparsesync . -C build-dir=$(TRAINERS)-objects
	$(TRAINERS)/bin/pytest --quiet -rsfE tests/trainers

test-aarch64:
	@tools/install_packages g++-aarch64-linux-gnu qemu-user ninja-build cmake
	tools/test_aarch64 $(CURDIR)/build/aarch64

bench: setup .venv/.demo .venv/.bench $(CHAIN)/.done
	@tools/install_packages zstd
	cmake --build build/release --target read_limit
	$(BIN)/python benchmarks/bench.py $(CHAIN) $(CHAINS) --json build/bench.json --chart docs/bench.png

$(CHAIN)/.done: | .venv/.demo
	$(BIN)/python benchmarks/grpo_chain.py $(CHAIN)
	@touch $@

bench-requests: setup .venv/.demo .venv/.bench
	$(BIN)/python benchmarks/many_tensors.py
	$(BIN)/python benchmarks/bucketing.py

bench-sharding: setup .venv/.test
	$(BIN)/python benchmarks/tracking.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/writers.py

bench-split: setup .venv/.demo .venv/.bench $(CHAIN)/.done
	$(BIN)/python benchmarks/split.py $(CHAIN) $(CHAINS)

bench-fp8: setup .venv/.demo .venv/.bench $(CHAIN)/.done
	$(BIN)/python benchmarks/quantized.py $(CHAIN)

bench-spans: setup .venv/.demo $(LONG_CHAIN)/.done
	$(BIN)/python benchmarks/spans.py $(LONG_CHAIN)

$(LONG_CHAIN)/.done: | .venv/.demo
	rm -rf $(LONG_CHAIN)
	$(BIN)/python benchmarks/grpo_chain.py $(LONG_CHAIN) --steps 132 --saved 2 --stream $(LONG_CHAIN)
	@touch $@

bench-pause: setup .venv/.demo .venv/.bench
	$(BIN)/python benchmarks/pause.py
	$(BIN)/python benchmarks/pause.py --ranks 2
	$(BIN)/python benchmarks/catch_up.py

bench-link: setup .venv/.bench
	@tools/install_packages iproute2
	$(BIN)/python benchmarks/thin_link.py
	$(BIN)/python benchmarks/distance.py

bench-fan-out: setup .venv/.bench
	$(BIN)/python benchmarks/fan_out.py

lint: setup .venv/.lint clang-packages
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake -S . -B build/lint -G Ninja --log-level=WARNING -DSPARSESYNC_UNITY=OFF \
		-DSPARSESYNC_DEVELOP=ON -DSPARSESYNC_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	tools/tidy build/lint $(filter %.cc,$(CXX_FILES))

format: .venv/.lint clang-packages
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

# $(1) is the build's name, $(2) its sanitizers and $(3) the target to build.
define sanitized_build
	cmake -S . -B build/$(1) -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_CXX_FLAGS=-O1 -DSPARSESYNC_DEVELOP=ON -DSPARSESYNC_SANITIZE=$(2) --log-level=WARNING
	cmake --build build/$(1) --target $(3)
endef

sanitize: packages clang-packages
	$(call sanitized_build,asan,"address$(,)undefined",sparsesync_tests sparsesync_simulator)
	tools/run_sanitized build/asan/tests/sparsesync_tests --gtest_brief=1
	SPARSESYNC_SEEDS=15 tools/run_sanitized build/asan/tests/sparsesync_simulator --gtest_brief=1
	$(call sanitized_build,tsan,thread,sparsesync_thread_tests)
	tools/run_sanitized build/tsan/tests/sparsesync_thread_tests --gtest_brief=1

simulate: setup
	cmake --build build/release --target sparsesync_simulator
	SPARSESYNC_SEEDS=$(SEEDS) build/release/tests/sparsesync_simulator
	$(BIN)/python tools/plant_faults.py build/release

soak: setup .venv/.test
	@tools/install_services $(CURDIR)/build/services
	$(BIN)/pytest --quiet -rsfE -m soak
	SPARSESYNC_SOAK=1 $(BIN)/pytest --quiet -s tests/python/test_kills.py tests/python/test_memory.py

fuzz: packages clang-packages
	$(call sanitized_build,fuzz,"address$(,)undefined$(,)fuzzer-no-link",sparsesync_fuzzer)
	tools/fuzz build/fuzz $(FUZZ_SECONDS)

clean:
	rm -rf build .venv

, := ,

packages:
	@tools/install_packages $(PACKAGES)

clang-packages:
	@tools/install_packages $(CLANG_PACKAGES)

$(BIN)/uv: | packages
	python3 -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.sparsesync: $(LIBRARY_FILES) .venv/.build | packages
	@echo "Building sparsesync. The first build takes a few minutes."
	$(INSTALL) --no-build-isolation --reinstall-package sparsesync --editable . \
		-C build-dir=build/release -C cmake.define.SPARSESYNC_DEVELOP=ON \
		-C 'build.targets=_core;sparsesync_emulator' -C 'install.components=python;emulator'
	@touch $@

$(ENGINES)/.engines $(OLDEST_VLLM)/.engines $(SGLANG)/.engines $(MODELS)/.models: pyproject.toml | $(BIN)/uv
	test -d $(@D) || $(BIN)/uv venv --quiet --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --group $(notdir $(@D))
	@touch $@

$(TRAINERS)/.trainers: pyproject.toml | $(BIN)/uv
	test -d $(@D) || PYENV_VERSION=3.12 $(BIN)/uv venv --quiet --python $(TRAINERS_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --group trainers
	@touch $@

.PRECIOUS: .venv/.%
.venv/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group $*
	@touch $@
