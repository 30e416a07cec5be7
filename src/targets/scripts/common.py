import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Tensors = dict[str, npt.NDArray[Any]]


def named_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition(":")
    if not name or not all(size.isdecimal() for size in sizes.split("x")):
        raise argparse.ArgumentTypeError(f"'{text}' should be a name and sizes, such as images:1x3x224x224")
    return name, [int(size) for size in sizes.split("x")]


def command_line(description: str | None, *, simulates: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--shape", type=named_shape, action="append", default=[], metavar="NAME:1x3x224x224")
    if simulates:
        meaning = "run the arrays of an .npz file, named after the inputs, and write the outputs to another"
        parser.add_argument("--simulate", type=Path, nargs=2, metavar=("SAMPLES", "RESULTS"), help=meaning)
    return parser


def input_shapes(graph: Any, given: list[tuple[str, list[int]]]) -> dict[str, list[int]]:
    shapes = {value.name: [size.dim_value for size in value.type.tensor_type.shape.dim] for value in graph.input}
    for name, _ in given:
        if name not in shapes:
            sys.exit(f"error: The model has no input '{name}'. Its inputs are: {', '.join(shapes)}.")
    shapes.update(given)
    for name, shape in shapes.items():
        if not all(size > 0 for size in shape):
            sys.exit(f"error: The input '{name}' has a dynamic size, and this tool needs fixed ones. Give --shape.")
    return shapes


def simulate(run: Callable[[Tensors], Tensors], shapes: dict[str, list[int]], samples: Path, results: Path) -> None:
    """Each array holds one input of every run, joined along the first axis."""
    with np.load(samples) as arrays:
        for name, shape in shapes.items():
            if name not in arrays or list(arrays[name].shape[1:]) != shape[1:] or arrays[name].size % np.prod(shape):
                sys.exit(f"error: '{samples}' needs an array '{name}' that joins inputs of the shape {shape}.")
        inputs = [arrays[name].reshape(-1, *shape) for name, shape in shapes.items()]
    runs = [run(dict(zip(shapes, feed, strict=True))) for feed in zip(*inputs, strict=True)]
    joined = {name: np.concatenate([np.atleast_1d(outputs[name]) for outputs in runs]) for name in runs[0]}
    np.savez(results, **joined)  # type: ignore[arg-type]
