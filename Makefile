# A short front for CMake. Each target first installs the packages that it lacks, naming them.
#   make [all] | demo [MODEL=path] | test | test-c | test-python | install [PREFIX=dir] | wheel
#   make test-oldest | test-models | test-training
#   make bench [NAMES=...] | report [NAMES=...] | soak [SECONDS=600]
#   make test-arm | test-cuda12 | test-free-threaded
#   make lint | format | sanitize | mutants [RIG=cuda] | fuzz [SECONDS=600] | clean

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
export PYTHON ?= python3

SOURCES = $(shell find include src cli bench examples python tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
WITH_PYTHON = -DFERRY_PYTHON=ON -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
TEST_ENV = $(BUILD)-venv/test
OLDEST_ENV = $(BUILD)-venv/oldest
OLDER_MODELS = $(BUILD)-venv/older-models
LINT_ENV = $(BUILD)-venv/lint
BENCH_ENV = $(BUILD)-venv/bench
WHEEL_ENV = $(BUILD)-venv/wheel
DEMO_MODEL = $(BUILD)/demo.safetensors
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:

# $(call build,folder,CMake flags[,build flags])
define build
	@cmake -S . -B $(1) -G Ninja $(2) $(CMAKE_FLAGS) --log-level=NOTICE
	@cmake --build $(1) -j $(JOBS) $(3)
endef

.PHONY: all demo test test-c test-python test-oldest test-models test-env package bench report soak wheel
.PHONY: test-arm test-cuda12 test-free-threaded
.PHONY: test-training lint format sanitize mutants fuzz install clean

all:
	@scripts/packages.sh build
	$(call build,$(BUILD))

demo: all
ifndef MODEL
	@test -f $(DEMO_MODEL) || { $(BUILD)/make_checkpoint $(DEMO_MODEL).part && mv $(DEMO_MODEL).part $(DEMO_MODEL); }
endif
	$(BUILD)/tensorferry info
	$(BUILD)/tensorferry load --verify "$(patsubst ~/%,$(HOME)/%,$(or $(MODEL),$(DEMO_MODEL)))"

test: test-c test-python

test-c:
	@scripts/packages.sh build test
	$(call build,$(BUILD),-DFERRY_TESTS=ON)
	cd $(BUILD) && ctest -j $(JOBS) --output-on-failure

test-env:
	@scripts/packages.sh python
	@scripts/venv.sh $(TEST_ENV) tests/python/requirements.txt

package:
	@scripts/packages.sh build test python
	$(call build,$(BUILD),$(WITH_PYTHON))
	@rm -rf $(BUILD)/site && cmake --install $(BUILD) --component python --prefix $(BUILD)/site >/dev/null

test-python: test-env package
	FERRY_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD)/site) $(TEST_ENV)/bin/python -m pytest -q

# It needs Python 3.11 or 3.12, and another 5 GB. The files left out need newer packages.
NOT_ON_OLDEST = dlpack_abi install interface manual report pretrained pretrained_architectures
test-oldest: package
	@scripts/venv.sh $(OLDEST_ENV) tests/python/oldest-requirements.txt
	PYTHONPATH=$(abspath $(BUILD)/site) $(OLDEST_ENV)/bin/python -m pytest -q \
		$(NOT_ON_OLDEST:%=--ignore tests/python/test_%.py)

# The older libraries go in front of the test environment's, whose pytest plug-ins they may lack.
MODEL_TESTS = tests/python/test_pretrained*.py tests/python/test_streaming_training.py tests/python/test_streaming_experts.py
test-models: test-env package
	FERRY_LONG_TESTS=1 PYTHONPATH=$(abspath $(BUILD)/site) $(TEST_ENV)/bin/python -m pytest -q $(MODEL_TESTS)
	$(TEST_ENV)/bin/python -m pip install -q --upgrade --target $(OLDER_MODELS) -r tests/python/older-models-requirements.txt
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(OLDER_MODELS)):$(abspath $(BUILD)/site) \
		$(TEST_ENV)/bin/python -m pytest -q $(MODEL_TESTS)

test-training: test-env package
	FERRY_LONG_TESTS=1 PYTHONPATH=$(abspath $(BUILD)/site) $(TEST_ENV)/bin/python -m pytest -q tests/python/test_dcp.py

# -O1 builds sooner, and the vector loops keep their own flags. Unless FERRY_LONG_TESTS=1, it runs
# the suites of those loops, and the others that are quick under qemu.
ARM_SYSROOT = $(abspath $(BUILD)-venv/arm)
FOR_ARM = -DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake -DCMAKE_SYSROOT=$(ARM_SYSROOT) -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1
ARM_SUITES = blocks|cast|convert|formats|offload|quantize|base|batch|hardship|lanes|manual|order|plan|prefetch|strided|sync|threads|view
test-arm:
	@scripts/packages.sh build arm
	@scripts/sysroot.sh $(ARM_SYSROOT)
	$(call build,$(BUILD)-arm,$(FOR_ARM) $(ON_CPU_ALONE) -DFERRY_TESTS=ON -DFERRY_WERROR=ON -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF,--target ferry_tests)
	cd $(BUILD)-arm && QEMU_LD_PREFIX=$(ARM_SYSROOT) QEMU_CPU=neoverse-n1 ctest -j $(JOBS) --output-on-failure \
		-R '^cpu[.]$(if $(FERRY_LONG_TESTS),,($(ARM_SUITES))$$)'

CUDA12 = $(abspath $(BUILD)-venv/cuda12)
test-cuda12:
	@scripts/packages.sh build test
	@scripts/conda.sh $(CUDA12) cuda-version=12.1 cuda-nvcc-impl cuda-cudart-static cuda-driver-dev
	$(call build,$(BUILD)-cuda12,-DFERRY_TESTS=ON -DFERRY_WERROR=ON -DFERRY_MPI=OFF -DCUDAToolkit_ROOT=$(CUDA12))
	cd $(BUILD)-cuda12 && ctest --output-on-failure -R '^(cuda[.]|double_buffer)'

# PyTorch takes another 5 GB. The -X option lets pytest.warns see the warnings of other threads.
FREE_THREADED = $(abspath $(BUILD)-venv/free-threaded)
THREAD_TESTS = threads copy file_objects interrupts late_writes offload plain_trees prefetch results streams
test-free-threaded:
	@scripts/packages.sh build
	@scripts/conda.sh $(FREE_THREADED)-python python-freethreading=3.14
	@PYTHON=$(FREE_THREADED)-python/bin/python scripts/venv.sh $(FREE_THREADED) tests/python/free-threaded-requirements.txt
	$(call build,$(BUILD)-free-threaded,-DFERRY_PYTHON=ON -DPython_EXECUTABLE=$(FREE_THREADED)/bin/python -DFERRY_WERROR=ON -DFERRY_MPI=OFF,--target ferry_native tensorferry_cli)
	@cd $(BUILD)-free-threaded && rm -rf site && cmake --install . --component python --prefix site >/dev/null
	PYTHONPATH=$(abspath $(BUILD)-free-threaded/site) $(FREE_THREADED)/bin/python -X context_aware_warnings=0 \
		-m pytest -q $(THREAD_TESTS:%=tests/python/test_%.py)

bench: all
	$(BUILD)/tensorferry bench $(NAMES)

report: package
	@scripts/venv.sh $(BENCH_ENV) bench/python/requirements.txt
	PYTHONPATH=$(abspath $(BUILD)/site) $(BENCH_ENV)/bin/python bench/python/report.py \
		--build $(BUILD) --json $(BUILD)/benchmarks.json $(if $(MODEL),--model "$(MODEL)") $(NAMES)
	$(BENCH_ENV)/bin/python bench/python/publish.py $(BUILD)/benchmarks.json

soak:
	@scripts/packages.sh build test
	$(call build,$(BUILD),-DFERRY_TESTS=ON)
	FERRY_SOAK_SECONDS=$(or $(SECONDS),600) $(BUILD)/ferry_tests $(or $(RIG),strict) soak

wheel:
	@scripts/packages.sh build python
	@scripts/venv.sh $(WHEEL_ENV) scripts/wheel-requirements.txt
	scripts/wheel.sh $(abspath $(WHEEL_ENV))/bin/python dist

# Neither the CUDA driver nor MPI runs cleanly under the sanitizers. The strict device's suites
# often sleep, so two run on each core.
ON_CPU_ALONE = -DFERRY_CUDA=OFF -DFERRY_MPI=OFF
sanitize:
	@scripts/packages.sh build test
	$(call build,$(BUILD)-asan,-DFERRY_TESTS=ON $(ON_CPU_ALONE) -DFERRY_SANITIZE='address;undefined')
	cd $(BUILD)-asan && setarch -R ctest -j $$((2 * $(JOBS))) --output-on-failure
	$(call build,$(BUILD)-tsan,-DFERRY_TESTS=ON $(ON_CPU_ALONE) -DFERRY_SANITIZE=thread)
	cd $(BUILD)-tsan && TSAN_OPTIONS=atexit_sleep_ms=50 setarch -R ctest -j $$((2 * $(JOBS))) --output-on-failure

mutants:
	@scripts/packages.sh build test
	$(call build,$(BUILD)-mutants,-DFERRY_TESTS=ON -DFERRY_MPI=OFF -DFERRY_CUDA=$(if $(filter cuda,$(RIG)),ON,OFF) -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-DFERRY_MUTANTS,--target ferry_tests)
	tests/mutants.sh $(BUILD)-mutants/ferry_tests $(RIG)

SECONDS ?= 600
FOR_LIBFUZZER = -DCMAKE_C_COMPILER=clang -DFERRY_SANITIZE='address;undefined;fuzzer-no-link'
fuzz:
	@scripts/packages.sh build test fuzz
	$(call build,$(BUILD)-fuzz,-DFERRY_TESTS=ON $(ON_CPU_ALONE) $(FOR_LIBFUZZER),--target fuzzers)
	tests/fuzz/run.sh $(BUILD)-fuzz $(SECONDS)

# Given several files at once, clang-tidy 14 can mistake any function for va_start. Its analyser
# takes most of the time, and by default here follows a third as many paths as it could.
ANALYSER_OPTIONS = -Xclang -analyzer-config -Xclang max-nodes=$(if $(FERRY_LONG_TESTS),225000,75000)
lint:
	@scripts/packages.sh build test lint python
	@scripts/venv.sh $(LINT_ENV) scripts/lint-requirements.txt
	@clang-format --dry-run --Werror $(SOURCES)
	$(LINT_ENV)/bin/python -m ruff format --check --quiet
	$(LINT_ENV)/bin/python -m ruff check --quiet
	$(LINT_ENV)/bin/python -m mypy python/tensorferry
	@cmake -S . -B $(BUILD)-lint -G Ninja $(WITH_PYTHON) -DFERRY_TESTS=ON -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF $(CMAKE_FLAGS) --log-level=NOTICE
	grep -oP '"file": "\K.*(?<!fatbin)\.c(?=")' $(BUILD)-lint/compile_commands.json | \
		xargs -d '\n' -P $(JOBS) -n 1 clang-tidy --quiet $(ANALYSER_OPTIONS:%=--extra-arg=%) -p $(BUILD)-lint

format:
	@scripts/packages.sh lint python
	@scripts/venv.sh $(LINT_ENV) scripts/lint-requirements.txt
	@clang-format -i $(SOURCES)
	@$(LINT_ENV)/bin/python -m ruff check --quiet --select I --fix
	@$(LINT_ENV)/bin/python -m ruff format --quiet

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan $(BUILD)-fuzz $(BUILD)-lint $(BUILD)-mutants $(BUILD)-venv
	rm -rf $(BUILD)-arm $(BUILD)-cuda12 $(BUILD)-free-threaded
