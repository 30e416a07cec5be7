#!/usr/bin/env bash
# Usage: tidy.sh JOBS CLANG_FLAG...
# Runs the clang-tidy on PATH on every .cpp file that build/lint lists. Half of its time would go into parsing the
# standard library and GoogleTest, so those are precompiled.
set -euo pipefail

jobs=$1
flags=("${@:2}")
standard=(algorithm chrono cmath filesystem format functional map mutex numeric optional random ranges set span
  unordered_map unordered_set variant vector)
# A precompiled header must agree with its users on these.
shared=(-O2 -fPIC)

# tidy NAME PATTERN HEADER...
tidy() {
  local header=$PWD/build/lint/tidy-$1.h pattern=$2
  shift 2
  printf '#include <%s>\n' "$@" >"$header"
  clang++-22 "${flags[@]}" -std=c++20 "${shared[@]}" -fpch-instantiate-templates -x c++-header "$header" -o "$header.pch"
  run-clang-tidy -quiet -j "$jobs" -p build/lint "${shared[@]/#/-extra-arg=}" -extra-arg=-include-pch \
    -extra-arg="$header.pch" "$pattern"
}

# These have their own instruction sets, or replace functions of the C library.
alone='/(cpu/simd|cli/faults)/'
tidy product "^(?!.*$alone).*(?<!_test)\\.cpp\$" "${standard[@]}"
tidy tests '_test\.cpp$' "${standard[@]}" gtest/gtest.h
run-clang-tidy -quiet -j "$jobs" -p build/lint "$alone.*\\.cpp\$"
