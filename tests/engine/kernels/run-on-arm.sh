#!/usr/bin/env bash
# Cross-compiles the kernel suite for 64-bit Arm and runs its portable kernels. Needs micromamba and qemu-user.
# Usage: tests/engine/kernels/run-on-arm.sh [WORK_FOLDER]
set -euo pipefail

cd "$(dirname "$0")/../../.."
work=$(realpath -m "${1:-build/arm}")
[[ -d $work/compiler ]] || micromamba create -qy -p "$work/compiler" -c conda-forge gxx_linux-aarch64=14
[[ -d $work/libraries ]] || micromamba create -qy -p "$work/libraries" -c conda-forge --platform linux-aarch64 gtest xxhash
compiler=$work/compiler/bin/aarch64-conda-linux-gnu-g++

objects=()
compile() {
  local flags=$1
  shift
  for source in "$@"; do
    objects+=("$work/${source//\//_}.o")
    # shellcheck disable=SC2086
    "$compiler" -std=c++20 $flags -DOCTILE_LIBRARY_FOLDER='""' -Iinclude -Isrc -Itests \
      -isystem "$work/libraries/include" -c "$source" -o "${objects[-1]}"
  done
}
compile "-O2 -Wall -Wextra -Wno-missing-field-initializers -fwrapv -ffp-contract=off" src/engine/cpu/simd/portable.cpp
compile -O0 src/engine/cpu/*.cpp src/engine/{arena,backend,devices,program}.cpp \
  src/core/{error,hash,machine,tensor,tensors}.cpp tests/engine/kernels/{suite,*_test}.cpp
compile -O1 tests/engine/kernels/{oracle,test_program}.cpp
"$compiler" "${objects[@]}" -L"$work/libraries/lib" -Wl,-rpath,"$work/libraries/lib" -lgtest_main -lgtest -pthread -ldl \
  -o "$work/kernels_test"
qemu-aarch64 -L "$("$compiler" -print-sysroot)" "$work/kernels_test" --gtest_brief=1 --gtest_filter='*cpu_portable*'
