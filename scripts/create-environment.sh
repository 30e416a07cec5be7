#!/usr/bin/env bash
# Usage: create-environment.sh FILE.yml PREFIX
# Makes PREFIX hold the packages of FILE.yml, without root. Does nothing if it already does.
set -euo pipefail

specification=$1
prefix=$2
installed=$prefix.yml # Written last, so an interrupted installation starts again.

micromamba_url=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64
micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

fail() {
  echo "$*" >&2
  exit 1
}

download() {
  if command -v curl >/dev/null; then
    curl --fail --location --silent --show-error --retry 2 --output "$2" "$1"
  else
    wget --quiet --output-document "$2" "$1"
  fi
}

fetch_micromamba() {
  local remedy="Put micromamba, mamba or conda on PATH and run make again."
  echo "Downloading $micromamba_url"
  mkdir -p "$(dirname "$1")"
  download "$micromamba_url" "$1.partial" || fail "Cannot download micromamba. $remedy"
  echo "$micromamba_sha256  $1.partial" | sha256sum --check --status ||
    fail "The downloaded micromamba has the wrong checksum, so it was not run. $remedy"
  chmod +x "$1.partial"
  mv "$1.partial" "$1"
}

if [[ -d $prefix ]] && cmp -s "$specification" "$installed"; then exit 0; fi
[[ $(uname -sm) == "Linux x86_64" ]] || fail "Octile builds on x86-64 Linux (or WSL2), and this is $(uname -sm)."

if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
  MAMBA_ROOT_PREFIX=$(dirname "$prefix")/micromamba
  export MAMBA_ROOT_PREFIX
  installer=$MAMBA_ROOT_PREFIX/bin/micromamba
  [[ -x $installer ]] || fetch_micromamba "$installer"
fi

echo "Installing $specification into $prefix"
rm -rf "$prefix" "$installed"
mkdir -p "$(dirname "$prefix")"
# Not every version of these installers has --yes, but all read the variables.
CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$installer" env create --prefix "$prefix" --file "$specification"
cp "$specification" "$installed"
