#!/usr/bin/env bash
# Usage: bundle-libraries.sh ENVIRONMENT shared|private PREFIX
# Copies the environment's libraries that the Octile in PREFIX needs into PREFIX/lib/octile, so that it can be moved.
#
# The process may already hold another protobuf, ONNX or zlib, and the loader would mix the two: it loads one library of
# a name, and shares C++ statics even between libraries that were opened privately. So the copies and all their symbols
# get names of their own. With "private" so does libstdc++, because Python may have loaded one that is too old. With
# "shared" it keeps them, for a C++ program to link.
set -euo pipefail
export LC_ALL=C

environment=$(realpath "$1")
cxx_runtime=$2
prefix=$(realpath "$3")
bundle=$prefix/lib/octile
patchelf=$environment/bin/patchelf
tools=$environment/bin/x86_64-conda-linux-gnu

# Only our own files: the prefix may be /usr/local.
own=()
for file in "$prefix"/bin/octile "$prefix"/lib/liboctile.so.* "$prefix"/lib/liboctile_{cuda,ort}.so "$prefix"/lib/_engine.*so; do
  if [[ -f $file && ! -L $file ]]; then own+=("$file"); fi
done

# Each library's file, by the name that it is asked for.
declare -A source_of
while read -r name _ path _; do
  if [[ $path == /* && $(realpath "$path") == "$environment"/* ]]; then source_of[$name]=$(realpath "$path"); fi
done < <(LD_LIBRARY_PATH=$environment/lib ldd "${own[@]}")

keeps_name() { [[ $cxx_runtime == shared && ($1 == libstdc++.* || $1 == libgcc_s.*) ]]; }
bundled_name() { if keeps_name "$1"; then echo "$1"; else echo "liboctile-${1#lib}"; fi; }

renames=()
for name in "${!source_of[@]}"; do
  keeps_name "$name" || renames+=(--replace-needed "$name" "$(bundled_name "$name")")
done

defined_symbols() {
  "$tools-nm" --dynamic --defined-only --without-symbol-versions "$@" | awk 'NF == 3 && $2 != "A" { print $3 }' | sort -u
}

# A process can have only one unwinder, so libgcc's symbols always keep their names.
kept=("${source_of[libgcc_s.so.1]}")
if keeps_name libstdc++.so.6; then kept+=("${source_of[libstdc++.so.6]}"); fi
symbol_names=$(mktemp)
trap 'rm -f "$symbol_names"' EXIT
comm -23 <(defined_symbols "${source_of[@]}") <(defined_symbols "${kept[@]}") | sed 's/.*/& &.octile/' >"$symbol_names"

# An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH, which may hold an older C++ runtime.
point_at_bundle() {
  "$patchelf" --force-rpath --set-rpath "$2" "$1"
  "$patchelf" "${renames[@]}" "$1"
  "$patchelf" --rename-dynamic-symbols "$symbol_names" "$1"
}

copy_licences() {
  local record package licences
  if [[ $1 == */site-packages/onnxruntime/capi/* ]]; then
    install -D -m 644 -t "$prefix/share/octile/licenses/onnxruntime" "${1%/capi/*}"/{LICENSE,ThirdPartyNotices.txt}
    return
  fi
  record=$(grep -lF "\"${1#"$environment"/}\"" "$environment"/conda-meta/*.json | head -1) || return 0
  package=$(basename "${record%-*-*}")
  licences=$(sed -n 's/.*"extracted_package_dir": *"\([^"]*\)".*/\1/p' "$record")/info/licenses
  mkdir -p "$prefix/share/octile/licenses/$package"
  sed -n 's/.*"license": *"\([^"]*\)".*/\1/p' "$record" >"$prefix/share/octile/licenses/$package/SPDX"
  if [[ -d $licences ]]; then cp -rT "$licences" "$prefix/share/octile/licenses/$package"; fi
}

mkdir -p "$bundle"
for name in "${!source_of[@]}"; do
  copy=$bundle/$(bundled_name "$name")
  rm -f "$copy"
  if keeps_name "$name" && [[ $(basename "${source_of[$name]}") != "$name" ]]; then
    # find_package reads the runtime's release from its full name.
    ln -s "$(basename "${source_of[$name]}")" "$copy"
    copy=$bundle/$(basename "${source_of[$name]}")
  fi
  "$tools-strip" --strip-unneeded -o "$copy" "${source_of[$name]}"
  keeps_name "$name" || "$patchelf" --set-soname "$(bundled_name "$name")" "$copy"
  point_at_bundle "$copy" '$ORIGIN'
  copy_licences "${source_of[$name]}"
done
for file in "${own[@]}"; do
  point_at_bundle "$file" '$ORIGIN/../lib/octile'
  # The system's unwinder comes first, since the C library also uses it. The copy adds what an old one lacks.
  if [[ $cxx_runtime == private && $file == *.so ]]; then "$patchelf" --add-needed libgcc_s.so.1 "$file"; fi
done
