"""Quantize three models for each vendor's target, read the vendor's file back, and measure the simulated grid.

A file must name only tensors of the float model written with it, and lead to the scale and zero point of every Q
node of the Q/DQ model. Exits with 1 if one does not.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from measure import octile, print_heading, print_row
from tasks import TASKS
from zoo import write_feeds

Grid = tuple[float, int]  # A scale and a zero point.


def symmetric(low: float, high: float) -> Grid:
    return max(-low, high) / 127, 0


def asymmetric(low: float, high: float) -> Grid:
    scale = (max(high, 0) - min(low, 0)) / 255
    return scale, round(-min(low, 0) / scale)


def power_of_two(low: float, high: float) -> Grid:
    step, _ = symmetric(low, high) if low < 0 else asymmetric(low, high)
    return 2.0 ** math.ceil(math.log2(0.99 * step)), 0


@dataclass(frozen=True)
class Format:
    file: str
    table: str | None  # The key above the entries.
    grid: Callable[[Any], Grid]


FORMATS = {
    "trt": Format("trt_clip_val.json", "blob_range", lambda entry: symmetric(0, entry)),
    "snpe": Format("snpe_encodings.json", "activation_encodings", lambda e: asymmetric(e[0]["min"], e[0]["max"])),
    "rv": Format("rk_quantized_param.json", "quantize_parameters", lambda e: asymmetric(*e["min"], *e["max"])),
    "atlas": Format("atlas_quant_param.json", None, lambda entry: (entry["scale"], entry["offset"] + 128)),
    "ti": Format("ti_blob_range.json", "blob_range", lambda entry: power_of_two(*entry)),
    "stpu": Format("stpu_minmax.json", None, lambda entry: symmetric(entry["min"], entry["max"])),
    "magicmind": Format("magicmind_quant_param.json", "blob_range", lambda e: asymmetric(e["min"], e["max"])),
    "imx": Format("imx_scale.json", "blob_range", lambda entry: (entry[0], 0)),
}


def simulated_grids(model: Path) -> dict[str, Grid]:
    graph = onnx.load(model).graph
    constants = {constant.name: onnx.numpy_helper.to_array(constant) for constant in graph.initializer}
    return {
        node.output[0].removesuffix("_quantized"): (float(constants[node.input[1]]), int(constants[node.input[2]]))
        for node in graph.node
        if node.op_type == "QuantizeLinear"
    }


def faults(target: str, quantized: Path) -> list[str]:
    form = FORMATS[target]
    document = json.loads(quantized.with_suffix(f".{form.file}").read_text())
    entries = document[form.table] if form.table else document
    graph = onnx.shape_inference.infer_shapes(onnx.load(quantized.with_suffix(".float.onnx"))).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    constants = {constant.name for constant in graph.initializer}
    derived = {node.name + suffix for node in graph.node for suffix in ("_W", "_b", "_weights", "_bias")}
    found = [f"'{name}' matches no tensor" for name in entries.keys() - floats - constants - derived]

    grids = simulated_grids(quantized)
    found += [f"'{name}' has no entry" for name in grids.keys() - entries.keys()]
    for name in grids.keys() & entries.keys():
        scale, zero_point = form.grid(entries[name])
        if not math.isclose(scale, grids[name][0], rel_tol=1e-6) or zero_point != grids[name][1]:
            found.append(f"'{name}' gives {scale, zero_point}, not {grids[name]}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from examples/resnet18/export.py")
    parser.add_argument("data", type=Path, help="holds models/, imagenet/ and cifar10/, as docs/results.md describes")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy/vendors"), help="keeps the files")
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=FORMATS, metavar="TARGET")
    parser.add_argument("--effort", default="fast")
    args = parser.parse_args()

    images = args.data / "imagenet"
    models: dict[Path, list[object]] = {args.model: [images / "calib", "--preprocess", "imagenet"]}
    for name in ("resnet8_cifar10", "ultraface_rfb320"):
        samples = write_feeds(TASKS[name](args.data).calibration[:64], args.work / name)
        models[args.data / "models" / name / "model.onnx"] = [samples]

    print_heading("Target", "Top-1", "Logit SQNR", "Grids read back", "Faults")
    all_hold = True
    for target in args.only:
        outputs = [args.work / f"{index}-{target}.onnx" for index in range(len(models))]
        results = []
        for index, (model, data) in enumerate(models.items()):
            flags = ("--target", target, "--effort", args.effort, "--statistics", args.work / f"{index}.stats")
            results.append(octile("quantize", model, "--data", *data, "-o", outputs[index], *flags))
        found = [f"{output.name}: {fault}" for output in outputs for fault in faults(target, output)]
        (distance,) = results[0]["outputs"].values()
        accuracy = octile("eval", outputs[0], "--data", images / "val.txt")["top1"]
        count = sum(len(simulated_grids(output)) for output in outputs)
        print_row(f"`{target}`", f"{accuracy:.1%}", f"{distance['sqnr_db']:.1f} dB", count, "; ".join(found) or "none")
        all_hold &= not found
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
