#!/usr/bin/env bash
# Cross-compiles the kernel suite for 64-bit Arm and runs its portable kernels under qemu.
# Needs micromamba, and Debian's packages qemu-user, googletest and libxxhash-dev.
# Usage: [JOBS=N] tests/engine/kernels/run-on-arm.sh [WORK_FOLDER]
set -euo pipefail

cd "$(dirname "$0")/../../.."
work=$(realpath -m "${1:-build/arm}")
gtest=/usr/src/googletest/googletest
compiler=$work/compiler/bin/aarch64-conda-linux-gnu-g++
[[ -x $compiler ]] || micromamba create -y -p "$work/compiler" -c conda-forge gxx_linux-aarch64=14
rm -f "$work"/*.o

compile() {
  local flags=$1
  shift
  for source in "$@"; do
    while (($(jobs -rp | wc -l) >= ${JOBS:-$(nproc)})); do wait -n; done
    # shellcheck disable=SC2086
    "$compiler" -std=c++20 $flags -DOCTILE_LIBRARY_FOLDER='""' -DOCTILE_SOURCE_DIR='"."' -Iinclude -Isrc -Itests \
      -I$gtest -I$gtest/include -idirafter /usr/include -c "$source" -o "$work/${source//\//_}.o" &
  done
}
compile "-O2 -fwrapv -ffp-contract=off" src/engine/cpu/simd/portable.cpp
compile -O1 tests/engine/kernels/{oracle,generation_oracle,test_program}.cpp
compile -O0 src/engine/cpu/*.cpp src/engine/{arena,backend,devices,packed_weights,program}.cpp \
  src/core/{error,hash,machine,plugin,tensor,tensors,text}.cpp tests/engine/kernels/{suite,*_test}.cpp \
  tests/support/fixtures.cpp $gtest/src/{gtest-all,gtest_main}.cc
wait
"$compiler" "$work"/*.o -static-libstdc++ -static-libgcc -pthread -ldl -o "$work/kernels_test"
qemu-aarch64 -L "$("$compiler" -print-sysroot)" "$work/kernels_test" --gtest_brief=1 --gtest_filter='*cpu_portable*'
