# make          builds build/bin/octile
# make demo     quantizes, evaluates and times a small CNN
# make plugins  adds the plug-ins that need LibTorch (learned rounding, training) and MPI
# make wheel    writes the Python package to dist/
# make tarball  writes the program, the C++ library and its headers to dist/
# make install  puts those under PREFIX
# make test     builds and runs the tests
# make test-vendors  tests the targets with their vendors' own tools
# make fuzz     fuzzes the readers of files
# make sanitize runs the C++ tests under ASan, UBSan and TSan
# make lint     checks format, clang-tidy, ruff and mypy
# make format   formats the C++, CUDA and Python sources
#
# Each installs what it needs into .env/ first, without root.

# The CUDA back end: auto (if nvcc and a GPU are present), on or off.
CUDA = auto
# Further arguments, such as CMAKE_ARGS=-DOCTILE_WERROR=ON or CTEST_ARGS='-R Conv'.
CMAKE_ARGS =
CTEST_ARGS =
PYTEST_ARGS =
JOBS = $(shell nproc)
PREFIX = $(HOME)/.local
# The wheel is for this Python's version. One for 3.12 also serves every later version.
PYTHON = python3

TOOLCHAIN := $(CURDIR)/.env/build
PLUGINS := $(CURDIR)/.env/plugins
LINTERS := $(CURDIR)/.env/lint
TEST_PYTHON := $(CURDIR)/.env/python
CONFIGURE = "$(TOOLCHAIN)/bin/cmake" -S . -G Ninja -DOCTILE_ENVIRONMENT="$(TOOLCHAIN)" \
  -DOCTILE_PLUGIN_PREFIX="$(PLUGINS)" -DOCTILE_CUDA=$(CUDA) $(CMAKE_ARGS)
CXX_SOURCES = $(shell find $(wildcard include src tests bench examples python) -regex '.*\.\(h\|cpp\|cu\|cuh\)')

export PATH := $(TOOLCHAIN)/bin:$(PATH)
# For the wheel's build.
export OCTILE_ENVIRONMENT := $(TOOLCHAIN)
export OCTILE_CUDA := $(CUDA)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: build plugins demo wheel tarball install library test test-cpp test-python test-vendors lint format
.PHONY: configure toolchain plugin-libraries python-libraries vendor-tools linters installed-wheel
# Ninja does the parallel work, and two of them must not share a build folder.
.NOTPARALLEL:

build: configure
	"$(TOOLCHAIN)/bin/cmake" --build build --target octile

plugins: plugin-libraries configure
	"$(TOOLCHAIN)/bin/cmake" --build build --target octile octile_plugins

demo: build
	@examples/fashion_mnist/demo.sh

wheel: toolchain
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

library: configure
	"$(TOOLCHAIN)/bin/cmake" --build build --target octile octile_library octile_provider

tarball: library
	"$(TOOLCHAIN)/bin/cpack" --config build/CPackConfig.cmake -B build/package
	mkdir -p dist && mv build/package/*.tar.gz dist/

install: library
	"$(TOOLCHAIN)/bin/cmake" --install build --strip --prefix "$(PREFIX)"

test: test-cpp test-python

test-cpp: plugin-libraries python-libraries configure
	"$(TEST_PYTHON)/bin/python" tests/conformance/write_node_cases.py .env/onnx-node-cases
	"$(TOOLCHAIN)/bin/cmake" --build build
	"$(TOOLCHAIN)/bin/ctest" --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_ARGS)

installed-wheel: python-libraries toolchain
	CMAKE_ARGS="$(CMAKE_ARGS)" "$(TEST_PYTHON)/bin/python" -m pip install --quiet --no-build-isolation --no-deps \
	  --force-reinstall --root-user-action ignore .

# The installed wheel, the tarball and the commands in the manual.
test-python: plugins library installed-wheel
	CXX="$(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++" "$(TEST_PYTHON)/bin/python" -m pytest --ignore tests/toolchains $(PYTEST_ARGS)

test-vendors: vendor-tools configure installed-wheel
	"$(TOOLCHAIN)/bin/cmake" --build build --target octile write_random_graphs
	"$(TEST_PYTHON)/bin/python" -m pytest tests/toolchains $(PYTEST_ARGS)

lint: toolchain linters plugin-libraries python-libraries
	@$(CONFIGURE) -B build/lint -DOCTILE_UNITY=OFF
	@"$(LINTERS)/bin/clang-format" --dry-run --Werror $(CXX_SOURCES)
	"$(LINTERS)/bin/ruff" check
	"$(LINTERS)/bin/ruff" format --diff
	"$(LINTERS)/bin/mypy"
	PATH="$(LINTERS)/bin:$$PATH" scripts/tidy.sh $(JOBS) $(CLANG_FLAGS) -isystem "$(TOOLCHAIN)/include"
	"$(LINTERS)/bin/clang-tidy" -quiet -p build/lint python/extension/*.cpp --extra-arg=-I"$(CURDIR)/src" \
	  $(foreach folder,include/python3.12 lib/python3.12/site-packages/nanobind/include,--extra-arg=-isystem"$(TEST_PYTHON)/$(folder)")

format: linters
	@"$(LINTERS)/bin/clang-format" -i $(CXX_SOURCES)
	"$(LINTERS)/bin/ruff" check --select I --fix
	"$(LINTERS)/bin/ruff" format

configure: toolchain
	@$(CONFIGURE) -B build

toolchain:
	@scripts/create-toolchain.sh "$(TOOLCHAIN)"

plugin-libraries:
	@scripts/create-environment.sh environment-plugins.yml "$(PLUGINS)"

python-libraries:
	@scripts/create-environment.sh environment-python.yml "$(TEST_PYTHON)"

vendor-tools: python-libraries
	@for file in tests/toolchains/requirements/*.txt; do \
	  scripts/create-vendor-environment.sh $$file "$(TEST_PYTHON)" "$(CURDIR)/.env/vendors/$$(basename $$file .txt)" || exit; \
	done

linters:
	@scripts/create-environment.sh environment-lint.yml "$(LINTERS)"

include tests/fuzz/sanitizers.mk
