# Shared by the examples.

octile=$(realpath -m "$(dirname "${BASH_SOURCE[0]}")/../build/bin/octile")
if [[ ! -x $octile ]]; then
  echo "Cannot find $octile. Run make first." >&2
  exit 2
fi

# step TITLE ARGUMENT... shows an octile command, then runs it.
step() {
  printf '\n== %s\n$ octile %s\n' "$1" "${*:2}"
  "$octile" "${@:2}"
}
