"""`python -m octile.dipoorlet` takes the place of `python -m dipoorlet`: it becomes `octile dipoorlet`."""

import os
import shutil
import sys
from pathlib import Path


def find_program() -> str | None:
    """Returns the program that OCTILE_PROGRAM names, else this checkout's, else the one on PATH."""
    if named := os.environ.get("OCTILE_PROGRAM"):
        return shutil.which(named)
    built = Path(__file__).resolve().parents[2] / "build" / "bin" / "octile"
    return shutil.which(built) or shutil.which("octile")


def main() -> int:
    program = find_program()
    if program is None:
        print("error: Cannot find the program 'octile'. Run make, or set OCTILE_PROGRAM to its path.", file=sys.stderr)
        return 2
    # Replacing this process keeps the launcher's variables, and lets its signals reach the program.
    os.execv(program, [program, "dipoorlet", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
