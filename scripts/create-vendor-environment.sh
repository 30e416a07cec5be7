#!/usr/bin/env bash
# Usage: create-vendor-environment.sh REQUIREMENTS.txt BASE PREFIX
# Makes PREFIX a Python environment with one vendor's tools, on top of the packages of BASE. Their own dependencies
# would bring gigabytes of CUDA libraries, so the file lists all that they import. Does nothing if it is up to date.
set -euo pipefail

requirements=$1
base=$2
prefix=$3
installed=$prefix.txt # Written last, so an interrupted installation starts again.

if [[ -d $prefix && $installed -nt $base.yml ]] && cmp -s "$requirements" "$installed"; then exit 0; fi
echo "Installing $requirements into $prefix"
rm -rf "$prefix" "$installed"
"$base/bin/python" -m venv --system-site-packages --without-pip "$prefix"
"$prefix/bin/python" -m pip install --quiet --no-deps --no-compile --requirement "$requirements"
cp "$requirements" "$installed"
