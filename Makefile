# make          builds build/bin/octile
# make demo     quantizes, evaluates and times a small CNN
# make plugins  adds the plug-ins that need LibTorch (learned rounding, training) and MPI
# make test     builds and runs the tests
# make lint     checks format, clang-tidy, ruff and mypy
# make format   formats the C++, CUDA and Python sources
#
# Each installs what it needs into .env/ first, without root.

# The CUDA back end: auto (if nvcc and a GPU are present), on or off.
CUDA = auto
# Further arguments, such as CMAKE_ARGS=-DOCTILE_WERROR=ON or CTEST_ARGS='-R Conv'.
CMAKE_ARGS =
CTEST_ARGS =
JOBS = $(shell nproc)

TOOLCHAIN := $(CURDIR)/.env/build
PLUGINS := $(CURDIR)/.env/plugins
LINTERS := $(CURDIR)/.env/lint
COMPILER := $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++
CXX_SOURCES = $(shell find $(wildcard include src tests bench examples python) -regex '.*\.\(h\|cpp\|cu\|cuh\)')

export PATH := $(TOOLCHAIN)/bin:$(PATH)
export CUDAHOSTCXX := $(COMPILER)
export CCACHE_DIR ?= $(CURDIR)/.env/ccache
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: build plugins demo test lint format configure toolchain plugin-libraries linters
# Ninja does the parallel work, and two of them must not share a build folder.
.NOTPARALLEL:

build: configure
	"$(TOOLCHAIN)/bin/cmake" --build build --parallel $(JOBS) --target octile

plugins: plugin-libraries configure
	"$(TOOLCHAIN)/bin/cmake" --build build --parallel $(JOBS) --target octile octile_plugins

demo: build
	@examples/fashion_mnist/demo.sh

test: plugin-libraries configure
	"$(TOOLCHAIN)/bin/cmake" --build build --parallel $(JOBS)
	"$(TOOLCHAIN)/bin/ctest" --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_ARGS)

lint: linters plugin-libraries configure
	@"$(LINTERS)/bin/clang-format" --dry-run --Werror $(CXX_SOURCES)
	"$(LINTERS)/bin/ruff" check
	"$(LINTERS)/bin/ruff" format --diff
	"$(LINTERS)/bin/mypy"
	PATH="$(LINTERS)/bin:$$PATH" run-clang-tidy -quiet -j $(JOBS) -p build '\.cpp$$'

format: linters
	@"$(LINTERS)/bin/clang-format" -i $(CXX_SOURCES)
	"$(LINTERS)/bin/ruff" check --select I --fix
	"$(LINTERS)/bin/ruff" format

# The environment's libraries need its newer libstdc++, so its compiler is also nvcc's host compiler.
configure: toolchain
	@"$(TOOLCHAIN)/bin/cmake" -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$(TOOLCHAIN)" \
	  -DCMAKE_CXX_COMPILER="$(COMPILER)" -DOCTILE_PLUGIN_PREFIX="$(PLUGINS)" \
	  -DCMAKE_CXX_COMPILER_LAUNCHER="$(TOOLCHAIN)/bin/ccache" -DOCTILE_CUDA=$(CUDA) $(CMAKE_ARGS)

toolchain:
	@scripts/create-environment.sh environment.yml "$(TOOLCHAIN)"

plugin-libraries:
	@scripts/create-environment.sh environment-plugins.yml "$(PLUGINS)"

linters:
	@scripts/create-environment.sh environment-lint.yml "$(LINTERS)"
