# A short front for CMake. Each target first installs the packages that it lacks, naming them.
#   make [all] | demo [MODEL=path] | test | bench [NAMES=...] | lint | format | sanitize
#   make mutants | install [PREFIX=dir] | clean

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

SOURCES = $(shell find include src cli bench examples tests -name '*.[ch]' -o -name '*.cu')
DEMO_MODEL = $(BUILD)/demo.safetensors
MAKEFLAGS += --no-print-directory

# $(call build,folder,CMake flags)
define build
	@cmake -S . -B $(1) -G Ninja $(2) $(CMAKE_FLAGS) --log-level=NOTICE
	@cmake --build $(1) -j $(JOBS)
endef

.PHONY: all demo test bench lint format sanitize mutants install clean

all:
	@scripts/packages.sh build
	$(call build,$(BUILD))

demo: all
ifndef MODEL
	@test -f $(DEMO_MODEL) || { $(BUILD)/make_checkpoint $(DEMO_MODEL).part && mv $(DEMO_MODEL).part $(DEMO_MODEL); }
endif
	$(BUILD)/tensorferry info
	$(BUILD)/tensorferry load --verify "$(patsubst ~/%,$(HOME)/%,$(or $(MODEL),$(DEMO_MODEL)))"

test:
	@scripts/packages.sh build test
	$(call build,$(BUILD),-DFERRY_TESTS=ON)
	cd $(BUILD) && ctest -j $(JOBS) --output-on-failure

bench: all
	$(BUILD)/tensorferry bench $(NAMES)

# Both are CPU-only builds, since the CUDA driver does not run under the sanitizers.
sanitize:
	@scripts/packages.sh build test
	$(call build,$(BUILD)-asan,-DFERRY_TESTS=ON -DFERRY_CUDA=OFF -DFERRY_SANITIZE='address;undefined')
	cd $(BUILD)-asan && setarch -R ctest -j $(JOBS) --output-on-failure
	$(call build,$(BUILD)-tsan,-DFERRY_TESTS=ON -DFERRY_CUDA=OFF -DFERRY_SANITIZE=thread)
	cd $(BUILD)-tsan && setarch -R ctest -j $(JOBS) --output-on-failure

mutants:
	@scripts/packages.sh build test
	tests/remove_waits.sh

lint:
	@scripts/packages.sh build test lint
	@clang-format --dry-run --Werror $(SOURCES)
	$(call build,$(BUILD)-lint,-DFERRY_TESTS=ON -DFERRY_WERROR=ON -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF)
	grep -oP '"file": "\K.*(?<!fatbin)\.c(?=")' $(BUILD)-lint/compile_commands.json | \
		xargs -d '\n' -P $(JOBS) -n 8 clang-tidy --quiet -p $(BUILD)-lint

format:
	@scripts/packages.sh lint
	@clang-format -i $(SOURCES)

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan $(BUILD)-lint
