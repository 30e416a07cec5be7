"""What the package raises, and warns with."""

from typing import Any


class Error(Exception):
    """Any failure of Octile. Its message names the file or node, the cause and the remedy."""


class InputError(Error, ValueError):
    """A wrong argument, model or data file. The command line exits with 2."""


class MachineError(Error, RuntimeError):
    """Memory, disk or device failed. The command line exits with 3."""


class QualityError(Error):
    """The files were written, but an output collapsed, a budget was missed or no layer is INT8.

    The command line exits with 1. `result` is what the call would have returned.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ResultWarning(UserWarning):
    """The result may not be what you want."""
