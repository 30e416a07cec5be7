"""Octile quantizes ONNX models to INT8 and runs them. docs/python.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

from octile._commands import analyze, bench, build, compare, evaluate, inspect, lint, quantize, run, train
from octile._errors import Error, InputError, MachineError, QualityError, ResultWarning

if TYPE_CHECKING:
    from octile._engine import Engine, TensorSpec
    from octile._generator import Generator

    __version__: str
else:

    def __getattr__(name: str) -> Any:
        """Loads NumPy and the engine on first use, so that the `octile` command starts without them."""
        if name in ("Engine", "TensorSpec"):
            return getattr(importlib.import_module("octile._engine"), name)
        if name == "Generator":
            return importlib.import_module("octile._generator").Generator
        if name in ("dipoorlet", "ort"):
            return importlib.import_module(f"octile.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("octile")
        raise AttributeError(f"module 'octile' has no attribute '{name}'")


__all__ = [
    "Engine",
    "Error",
    "Generator",
    "InputError",
    "MachineError",
    "QualityError",
    "ResultWarning",
    "TensorSpec",
    "analyze",
    "bench",
    "build",
    "compare",
    "evaluate",
    "inspect",
    "lint",
    "quantize",
    "run",
    "train",
]
