"""The `octile` command, and `python -m octile`."""

import sys

from octile._program import become_program


def main() -> None:
    become_program(sys.argv[1:])


if __name__ == "__main__":
    main()
