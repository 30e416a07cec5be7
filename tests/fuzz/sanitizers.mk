# `make fuzz` and `make sanitize`, which docs/architecture.md describes. They compile with the linters' Clang, into
# build-address/ and build-thread/.

# Of processor time for each target. 0: the same few inputs every time.
FUZZ_SECONDS = 0
FUZZ_TARGETS = model plan statistics numpy image engine records tensorrt labels
# Test programs without their "_test", such as 'data graph'. Empty: all.
SANITIZED_TESTS ?=

SANITIZED_PROGRAMS = $(if $(SANITIZED_TESTS),$(SANITIZED_TESTS:%=%_test),octile_tests)
CLANG_FLAGS = --target=x86_64-conda-linux-gnu --gcc-toolchain=$(TOOLCHAIN) \
  --sysroot=$(TOOLCHAIN)/x86_64-conda-linux-gnu/sysroot -DNDEBUG

# Protobuf is not built with ASan, so it does not keep up the marks that its headers put on containers. Where memory runs
# out, Octile's own message is wanted.
export ASAN_OPTIONS ?= detect_container_overflow=0:allocator_may_return_null=1:allow_addr2line=1
export LSAN_OPTIONS ?= suppressions=$(CURDIR)/tests/fuzz/leaks.txt:print_suppressions=0
export UBSAN_OPTIONS ?= print_stacktrace=1
export TSAN_OPTIONS ?= halt_on_error=1:allow_addr2line=1

.PHONY: fuzz sanitize sanitize-address sanitize-thread sanitized-programs

# Only compiles what the other targets run.
sanitized-programs: configure-address configure-thread
	"$(TOOLCHAIN)/bin/cmake" --build build-address --parallel $(JOBS) --target octile-fuzz $(SANITIZED_PROGRAMS)
	"$(TOOLCHAIN)/bin/cmake" --build build-thread --parallel $(JOBS) --target concurrency_test

fuzz: configure-address
	"$(TOOLCHAIN)/bin/cmake" --build build-address --parallel $(JOBS) --target octile-fuzz
	@printf '%s\n' $(FUZZ_TARGETS) | \
	  xargs -n 1 -P $(JOBS) tests/fuzz/run.sh build-address/bin/octile-fuzz build-address/fuzz $(FUZZ_SECONDS)

sanitize: sanitize-address sanitize-thread

sanitize-address: configure-address
	"$(TOOLCHAIN)/bin/cmake" --build build-address --parallel $(JOBS) --target $(SANITIZED_PROGRAMS)
	@ls $(patsubst %,build-address/tests/bin/%_test,$(or $(SANITIZED_TESTS),*)) | \
	  xargs -I PROGRAM -P $(JOBS) env PROGRAM --gtest_brief=1

sanitize-thread: configure-thread
	"$(TOOLCHAIN)/bin/cmake" --build build-thread --parallel $(JOBS) --target concurrency_test
	build-thread/tests/bin/concurrency_test --gtest_brief=1

configure-%: toolchain linters
	@"$(TOOLCHAIN)/bin/cmake" -S . -B build-$* -G Ninja -DCMAKE_PREFIX_PATH="$(TOOLCHAIN)" \
	  -DCMAKE_CXX_COMPILER="$(LINTERS)/bin/clang++-22" -DCMAKE_CXX_FLAGS="$(CLANG_FLAGS)" -DCMAKE_BUILD_TYPE=Sanitized \
	  -DCMAKE_PROJECT_octile_INCLUDE="$(CURDIR)/cmake/sanitizers.cmake" -DOCTILE_SANITIZER=$* -DOCTILE_CUDA=off
