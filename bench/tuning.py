"""Check `quantize --tune-for` on models where INT8 may not pay, and print a Markdown table.

Each model is timed afresh with `octile bench`, in turns: in every float engine, with all layers in INT8, and as tuning
wrote it. The exit status is 1 if a tuned model is more than 3% slower than the best float engine.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent / "accuracy"))

import numpy as np
import onnx
from measure import octile, print_heading, print_row
from onnx import helper, numpy_helper

FLOAT_ENGINES = {"cpu": ["", "--strict"], "cuda": ["", "--float fp16"]}
TOLERANCE = 1.03


@dataclass
class Network:
    """A chain of nodes with random weights."""

    shape: list[int]
    nodes: list[Any] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)
    last: str = "x"

    def add(self, op: str, *weight_shapes: tuple[int, ...], **attributes: Any) -> None:
        inputs = [self.last]
        for shape in weight_shapes:
            inputs.append(f"w{len(self.weights)}")
            values = np.random.default_rng(len(self.weights)).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
            self.weights.append(numpy_helper.from_array(values.astype(np.float32), inputs[-1]))
        self.last = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [self.last], self.last, **attributes))

    def save(self, file: Path) -> None:
        source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        result = helper.make_tensor_value_info(self.last, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, file.stem, [source], [result], self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), file)


def convolutions(channels: list[int], side: int, kernel: int) -> Network:
    network = Network([1, channels[0], side, side])
    for before, after in pairwise(channels):
        network.add("Conv", (after, before, kernel, kernel), (after,), pads=[kernel // 2] * 4)
        network.add("Relu")
    return network


def products(width: int, blocks: int) -> Network:
    network = Network([1, width])
    for _ in range(blocks):
        network.add("MatMul", (width, width))
        network.add("LayerNormalization", (width,), (width,))
        network.add("Relu")
    return network


MODELS: dict[str, Callable[[], Network]] = {
    "3x3 Convs of 3, 8, 16, 8, 3 channels, 512x512": lambda: convolutions([3, 8, 16, 8, 3], 512, 3),
    "One 1x1 Conv of 3 channels, 512x512": lambda: convolutions([3, 3], 512, 1),
    "8 blocks of MatMul, LayerNorm and Relu, 16 wide": lambda: products(16, 8),
    "The same, 64 wide": lambda: products(64, 8),
    "3x3 Convs of 128 channels, 56x56": lambda: convolutions([128] * 4, 56, 3),
}


def measure(title: str, network: Network, device: str, common: list[str], rounds: int, work: Path) -> bool:
    model, samples = work / "float.onnx", work / "samples.npy"
    network.save(model)
    np.save(samples, np.random.default_rng(0).standard_normal([16, *network.shape[1:]], dtype=np.float32))
    quantize = ["quantize", model, "--data", samples, "--effort", "fast", "--no-report", *common, "-o"]
    octile(*quantize, work / "int8.onnx", device=device)
    tuned = octile(*quantize, work / "tuned.onnx", "--tune-for", device, device=device)

    runs = [(model, flags) for flags in FLOAT_ENGINES[device]]
    runs += [(work / "int8.onnx", "--float fp16" if device == "cuda" else "")]
    runs += [(work / "tuned.onnx", tuned["tuning"]["flags"])]
    times = [
        [
            octile("bench", file, *flags.split(), *common, "--seconds", 0.1, device=device)["median_ms"]
            for file, flags in runs
        ]
        for _ in range(rounds)
    ]
    *floats, int8, chosen = np.min(times, axis=0)
    kept = f"{tuned['int8_layers']} of {tuned['int8_layers'] + len(tuned['float_layers'])}"
    cells = (f"{ms:.4g}" for ms in (min(floats), int8, chosen))
    print_row(title, *cells, f"{chosen / min(floats):.2f}", kept, tuned["tuning"]["summary"])
    return bool(chosen <= TOLERANCE * min(floats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=FLOAT_ENGINES, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="each time is the lowest median of so many")
    arguments = parser.parse_args()
    common = ["--threads", str(arguments.threads)]
    print_heading("Model", "Best float, ms", "All INT8, ms", "Tuned, ms", "Tuned over float", "INT8 layers", "Summary")
    with tempfile.TemporaryDirectory() as work:
        passed = [
            measure(title, make(), arguments.device, common, arguments.rounds, Path(work))
            for title, make in MODELS.items()
        ]
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
