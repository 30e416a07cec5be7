"""Measure how each command's CPU time and peak memory grow with the number of nodes, and print a Markdown table.

The layers are tiny, so the time goes into handling the graph and not into arithmetic. It needs GNU time. The exit
status is 1 if a ratio is more than 1.5 times that of the sizes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent / "accuracy"))

import numpy as np
import onnx
from measure import OCTILE, print_heading, print_row
from onnx import helper, numpy_helper

WIDTH = 8
IMAGE = [1, WIDTH, 4, 4]
SAMPLES = 16
TOLERANCE = 1.5
# In order: the later ones read what the first wrote.
COMMANDS = {
    "quantize --effort fast": "quantize model.onnx --data data.npz --effort fast -o fast.onnx",
    "quantize": "quantize model.onnx --data data.npz -o default.onnx",
    "build": "build fast.onnx -o fast.engine",
    "run": "run fast.onnx --data data.npz -o outputs.npz",
    "lint": "lint fast.onnx",
    "inspect": "inspect fast.onnx",
    "analyze": "analyze model.onnx fast.onnx --data data.npz",
}


class Graph:
    """Nodes with random weights, from the input x."""

    def __init__(self, shape: list[Any]) -> None:
        self.shape = shape
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.random = np.random.default_rng(0)

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int, gain: float = 1) -> str:
        return self.constant((gain * self.random.standard_normal(shape) / np.sqrt(WIDTH)).astype(np.float32))

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name + "_output"], name, **attributes))
        return name + "_output"

    def conv(self, x: str, gain: float = 1) -> str:
        return self.add("Conv", x, self.weights(WIDTH, WIDTH, 1, 1, gain=gain), self.weights(WIDTH, gain=gain))

    def linear(self, x: str, gain: float = 1) -> str:
        product = self.add("MatMul", x, self.weights(WIDTH, WIDTH, gain=gain))
        return self.add("Add", product, self.weights(WIDTH, gain=gain))

    def save(self, folder: Path) -> None:
        source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "scale", [source], [result], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, folder / "model.onnx")
        sizes = [size if isinstance(size, int) else WIDTH for size in self.shape[1:]]
        samples = np.random.default_rng(1).standard_normal([SAMPLES, *sizes])
        np.savez(folder / "data.npz", x=samples.astype(np.float32))


def chain(nodes: int) -> Graph:
    """Residual blocks of Conv, Relu, Conv and Add."""
    graph, x = Graph(IMAGE), "x"
    while len(graph.nodes) < nodes:
        x = graph.add("Add", graph.conv(graph.add("Relu", graph.conv(x)), gain=1 / nodes), x)
    return graph


def transformer(nodes: int) -> Graph:
    """Attention and feed-forward blocks of a dynamic length, with the shape arithmetic that exporters write."""
    graph, x = Graph(["batch", "length", WIDTH]), "x"
    first_two, heads, merged = (graph.constant(values) for values in ([0, 1], [2, WIDTH // 2], [WIDTH]))

    def reshape(tensor: str, last: str) -> str:
        leading = graph.add("Gather", graph.add("Shape", tensor), first_two)
        return graph.add("Reshape", tensor, graph.add("Concat", leading, last, axis=0))

    def normalize(tensor: str) -> str:
        return graph.add("LayerNormalization", tensor, graph.weights(WIDTH), graph.weights(WIDTH))

    while len(graph.nodes) < nodes:
        normal = normalize(x)
        queries, keys, values = (
            graph.add("Transpose", reshape(graph.linear(normal), heads), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = graph.add("MatMul", graph.add("Softmax", graph.add("MatMul", queries, keys)), values)
        mixed = reshape(graph.add("Transpose", mixed, perm=[0, 2, 1, 3]), merged)
        x = graph.add("Add", graph.linear(mixed, gain=1 / nodes), x)
        x = graph.add("Add", graph.linear(graph.add("Relu", graph.linear(normalize(x))), gain=1 / nodes), x)
    return graph


def wide(nodes: int) -> Graph:
    """Branches of Conv, Relu and Conv that all read the input and meet in one Concat."""
    graph = Graph(IMAGE)
    branches = [graph.conv(graph.add("Relu", graph.conv("x"))) for _ in range(nodes // 3)]
    graph.add("Concat", *branches, axis=1)
    return graph


def fallbacks(nodes: int) -> Graph:
    """The chain, with an operator in each block that only ONNX Runtime has."""
    graph, x = Graph(IMAGE), "x"
    while len(graph.nodes) < nodes:
        x = graph.add("Add", graph.conv(graph.add("Atan", graph.conv(x)), gain=1 / nodes), x)
    return graph


SHAPES: dict[str, Callable[[int], Graph]] = {shape.__name__: shape for shape in (chain, transformer, wide, fallbacks)}


def cost(command: str, folder: Path) -> tuple[float, float]:
    """CPU seconds and peak resident MB."""
    # A child's peak starts at that of the process that forked it, so GNU time is the one to do so.
    timed = ["time", "--quiet", "--format", "%U %S %M", "--output", "cost", os.fspath(OCTILE), *command.split()]
    if command.startswith(("build", "inspect")):
        timed += ["--data", "data.npz"]
    done = subprocess.run([*timed, "--device", "cpu", "--threads", "1", "-q"], cwd=folder, capture_output=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"octile {command} ended with status {done.returncode}:\n{done.stderr.decode()}")
    user, system, kilobytes = map(float, (folder / "cost").read_text().split())
    return user + system, kilobytes / 1000


def measure(shape: str, sizes: list[int], commands: list[str], root: Path) -> bool:
    """Print a row for each command, and return whether all grow slowly enough."""
    folders = [root / f"{shape}-{size}" for size in sizes]
    for size, folder in zip(sizes, folders, strict=True):
        folder.mkdir()
        SHAPES[shape](size).save(folder)
    worst = 0.0
    for name in commands:
        times, memories = zip(*(cost(COMMANDS[name], folder) for folder in folders), strict=True)
        ratios = [times[1] / times[0], memories[1] / memories[0]]
        cells = [f"{times[0]:.2f}", f"{times[1]:.2f}", f"{ratios[0]:.1f}"]
        print_row(shape, name, *cells, f"{memories[0]:.0f}", f"{memories[1]:.0f}", f"{ratios[1]:.1f}")
        worst = max(worst, *ratios)
    return worst <= TOLERANCE * sizes[1] / sizes[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs=2, default=[2000, 20000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--skip", nargs="+", choices=list(COMMANDS)[1:], default=[], help="commands to leave out")
    parser.add_argument("--keep", type=Path, help="an empty folder for the models, which are otherwise deleted")
    options = parser.parse_args()
    commands = [name for name in COMMANDS if name not in options.skip]
    seconds, megabytes = ([f"{size:,} nodes, {unit}" for size in options.nodes] for unit in ("s", "MB"))
    print_heading("Graph", "Command", *seconds, "Ratio", *megabytes, "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        passed = [measure(shape, options.nodes, commands, options.keep or Path(scratch)) for shape in options.shapes]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
