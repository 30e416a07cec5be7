"""Compiles a model for a Rockchip NPU: a Q/DQ one, or a float one with its ranges.

It needs: pip install rknn-toolkit2
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from common import Tensors, command_line, input_shapes, simulate
from rknn.api import RKNN
from ruamel.yaml import YAML

LONGEST_NAME = 100  # Of 128: RKNN adds endings.


def require(status: int, step: str) -> None:
    if status != 0:
        sys.exit(f"error: RKNN failed to {step}. Its messages are above.")


def with_own_names(graph: Any, known: dict[str, Any]) -> dict[str, Any]:
    """Adds the names that RKNN has given to known tensors, as to a Gemm's result before a Reshape of its own."""
    entries = dict(known)
    renamers = [node for node in graph.node if node.op_type in ("exDataConvert", "Reshape", "Transpose")]
    for node in reversed(renamers):
        if node.output[0] in entries:
            entries.setdefault(node.input[0], entries[node.output[0]])
    for node in renamers:
        if node.input[0] in entries:
            entries.setdefault(node.output[0], entries[node.input[0]])
    return entries


def loaded(model: Any, shapes: dict[str, list[int]], **settings: object) -> Any:
    """Writes model.onnx into the working folder."""
    # Some of RKNN's rewrites fail on constants that are held as bytes, since it cannot write to those.
    for constant in model.graph.initializer:
        if constant.data_type == onnx.TensorProto.FLOAT and constant.raw_data:
            constant.float_data[:] = onnx.numpy_helper.to_array(constant).ravel().tolist()
            constant.ClearField("raw_data")
    onnx.save(model, "model.onnx")
    rknn = RKNN()
    rknn.config(**settings)
    require(rknn.load_onnx("model.onnx", list(shapes), list(shapes.values())), "read the model")
    return rknn


def shorten_names(graph: Any, entries: dict[str, Any]) -> None:
    """RKNN would cut them in a way of its own."""
    inner = {name for node in graph.node for name in node.output} - {value.name for value in graph.output}
    short = {name: f"long_name_{number}" for number, name in enumerate(sorted(inner)) if len(name) > LONGEST_NAME}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [short.get(name, name) for name in names]
    entries.update({short[name]: entries[name] for name in short.keys() & entries.keys()})


def built_from_ranges(
    source: Any, ranges: dict[str, Any], samples: Tensors, shapes: dict[str, list[int]], platform: str
) -> Any:
    """RKNN takes ranges only as changes to a calibration of its own, which also serves the tensors that it adds."""
    bounds, floats = ranges["quantize_parameters"], ranges["custom_quantize_layers"]
    known = {name: (bounds.get(name, {}), name in floats) for name in bounds | floats}
    shorten_names(source.graph, known)
    lines = []
    for number in range(len(samples) // len(shapes)):
        files = [f"{number}-{position}.npy" for position in range(len(shapes))]
        for file, (name, shape) in zip(files, shapes.items(), strict=True):
            if list(samples[f"{number}:{name}"].shape) != shape:
                sys.exit(f"error: The samples of '{name}' have another shape than {shape}. Quantize at that shape.")
            np.save(file, samples[f"{number}:{name}"])
        lines.append(" ".join(files))
    Path("samples.txt").write_text("\n".join(lines))
    rknn = loaded(source, shapes, target_platform=platform, quantized_method="layer")
    require(rknn.hybrid_quantization_step1("samples.txt"), "calibrate")

    settings = Path("model.quantization.cfg")
    yaml = YAML(typ="safe")
    config = yaml.load(settings)
    graph = onnx.load("model.model").graph
    entries = with_own_names(graph, known)
    computed = {name for node in graph.node for name in node.output}
    for name, own in config["quantize_parameters"].items():
        bound, is_float = entries.get(name, ({}, False))
        own.update(bound)
        if is_float and name in computed and own["dtype"] == "int8":
            config["custom_quantize_layers"][name] = "float16"
    yaml.dump(config, settings)
    rknn = RKNN()
    require(rknn.hybrid_quantization_step2("model.model", "model.data", str(settings)), "build the model")
    return rknn


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--platform", required=True, help="the chip, such as rk3568 or rk3588")
    parser.add_argument("--ranges", type=Path, help="for a float model")
    parser.add_argument("--samples", type=Path, help="that Octile wrote with the ranges")
    args = parser.parse_args()
    if bool(args.ranges) != bool(args.samples):
        parser.error("--ranges and --samples go together")
    model, output, folder = onnx.load(args.model), args.output.resolve(), Path.cwd()
    graph = model.graph
    shapes = input_shapes(graph, args.shape)
    ranges = json.loads(args.ranges.read_bytes()) if args.ranges else None
    samples = dict(np.load(args.samples)) if args.samples else {}

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # RKNN writes files of its own wherever it runs.
        if ranges:
            rknn = built_from_ranges(model, ranges, samples, shapes, args.platform)
        else:
            rknn = loaded(model, shapes, target_platform=args.platform)
            require(rknn.build(do_quantization=False), "build the model")
        require(rknn.export_rknn(str(output)), "write the model")
        print(f"Wrote '{args.output}'.")
        if args.simulate:
            require(rknn.init_runtime(), "start its simulator")

            def run(feed: Tensors) -> Tensors:
                results = rknn.inference(list(feed.values()), data_format=["nchw"] * len(feed))
                return {value.name: result for value, result in zip(graph.output, results, strict=True)}

            simulate(run, shapes, *(folder / file for file in args.simulate))


if __name__ == "__main__":
    main()
