"""Lint two of ONNX Runtime's quantized ImageNet classifiers for TensorRT, repair them, and compare before and after.

One has Q/DQ on its weighted operators only, as training frameworks export. The other is its quantizer's default.
Exits with 1 if a finding remains after the repair.
"""

import sys
from collections import Counter
from pathlib import Path

import imagenet
import onnx
import peer
from measure import octile, print_heading, print_row

WEIGHTED = ["Conv", "Gemm"]
WEIGHTED_ONLY = {
    "op_types_to_quantize": WEIGHTED,
    "extra_options": {
        "ActivationSymmetric": True,
        "AddQDQPairToWeight": True,
        "DedicatedQDQPair": True,
        "OpTypesToExcludeOutputQuantization": WEIGHTED,
        "QuantizeBias": False,
    },
}


def with_float_residuals(source: Path) -> Path:
    """ONNX Runtime gives a pair to every reader of a quantized tensor. This removes those of the additions."""
    model = onnx.load(source)
    producers = {node.output[0]: node for node in model.graph.node}
    for add in [node for node in model.graph.node if node.op_type == "Add"]:
        for position, name in enumerate(add.input):
            if producers[name].op_type == "DequantizeLinear":
                add.input[position] = producers[producers[name].input[0]].input[0]
    read = {name for node in model.graph.node for name in node.input}
    for node in [node for name, node in producers.items() if node.op_type == "DequantizeLinear" and name not in read]:
        model.graph.node.remove(producers[node.input[0]])
        model.graph.node.remove(node)
    output = source.with_suffix(".only.onnx")
    onnx.save(model, output)
    return output


def main() -> int:
    original, images, folder = imagenet.parse_arguments(__doc__)

    def report(title: str, model: Path) -> int:
        findings = octile("lint", model, "--target", "tensorrt", may_miss=True)["findings"]
        rules = ", ".join(f"{count} `{rule}`" for rule, count in Counter(f["rule"] for f in findings).items())
        layers = octile("inspect", model, "--shape", "x:1x3x224x224")["layers"]
        floats = sum(layer["precision"] != "int8" for layer in layers)
        megabytes = sum(layer["bytes"] for layer in layers) / 1e6
        top1 = octile("eval", model, "--data", images / "val.txt", "--preprocess", "imagenet")["top1"]
        print_row(title, rules or "none", floats, f"{megabytes:.1f}", f"{top1:.1%}")
        return len(findings)

    calibration = list(imagenet.feeds(images / "calib.txt"))
    weighted = peer.quantize_static(original, calibration, "MinMax", folder, **WEIGHTED_ONLY)
    weighted_only = with_float_residuals(weighted)
    default = peer.quantize_static(original, calibration, "MinMax", folder)
    data = ("--data", images / "calib", "--preprocess", "imagenet")
    remaining = 0
    print_heading("Model", "Findings", "Float steps in the engine", "MB moved", "Top-1")
    for title, model, options in (("Weighted operators only", weighted_only, data), ("Its default", default, ())):
        report(title, model)
        fixed = model.with_suffix(".fixed.onnx")
        octile("lint", model, "--target", "tensorrt", "--fix", "-o", fixed, *options)
        onnx.checker.check_model(fixed, full_check=True)
        remaining += report("After `--fix --data`" if options else "After `--fix`", fixed)
    return 0 if remaining == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
