"""`python -m octile.dipoorlet` takes the place of `python -m dipoorlet`: it becomes `octile dipoorlet`."""

import os
import sys
import warnings

from octile._errors import QualityError, ResultWarning
from octile._program import become_program, run_program

__all__ = ["run"]


def run(*arguments: str | int | float | os.PathLike[str]) -> None:
    """Does what `octile dipoorlet` does with these arguments, such as "-M", "model.onnx", "-I", "data", "-N", 100."""
    words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in arguments]
    outcome = run_program(["dipoorlet", *words])
    if not outcome.passed:
        raise QualityError(" ".join(outcome.warnings))
    for warning in outcome.warnings:
        warnings.warn(warning, ResultWarning, stacklevel=2)


if __name__ == "__main__":
    become_program(["dipoorlet", *sys.argv[1:]])
