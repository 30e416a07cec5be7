#!/usr/bin/env bash
# Usage: run.sh PROGRAM FOLDER SECONDS TARGET
# Fuzzes one target in FOLDER/TARGET: for SECONDS of processor time, going on from the corpus of earlier runs, or, if
# SECONDS is 0, for a fixed number of inputs that is the same every time.
set -euo pipefail

program=$1
folder=$2/$4
seconds=$3
target=$4

# Allocations above the limits in docs/formats.md are findings. The timeout allows for a busy machine.
flags=(-max_len=8192 -malloc_limit_mb=1100 -rss_limit_mb=4096 -timeout=60 -reload=0 -print_final_stats=1
  "-dict=$(realpath "$(dirname "$0")")/words.dict")
if ((seconds == 0)); then
  folder+=-seeded
  rm -rf "$folder"
  # Values that the code compares could be addresses, which differ between runs.
  flags+=(-seed=1 -runs=3000 -use_cmp=0)
fi

mkdir -p "$folder"
if ! "$program" "$target" "$folder" "$seconds" "${flags[@]}" corpus >"$folder/log" 2>&1; then
  tail -n 60 "$folder/log"
  echo "The target '$target' has a finding. Its input is in $folder, and docs/architecture.md says how to repeat it."
  exit 1
fi
echo "$target: no finding in $(sed -n 's/^stat::number_of_executed_units: *//p' "$folder/log") inputs," \
  "$(grep -o ' cov: [0-9]*' "$folder/log" | tail -n 1 | tr -dc 0-9) edges covered"
