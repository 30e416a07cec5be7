"""Quantize trained models on the defaults with a GPU, and time each against its float form in Octile's own FP16.

    trained.py IMAGES MODEL=PREPROCESSING ...

It also times `quantize` itself, on those models and on an untrained DeepLabV3-ResNet50 at 520 x 520.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "accuracy"))

import onnx
import torch
from families import segmenter
from measure import octile, print_heading, print_row

SAMPLES = 128


def export_deeplab(file: Path) -> Path:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model, _ = segmenter("deeplabv3_resnet50", 2)
    torch.onnx.export(model, (torch.zeros(1, 3, 520, 520),), file, input_names=["x"], opset_version=17, dynamo=False)
    return file


def speedups(source: Path, quantized: Path) -> str:
    """At batch 1, and at 32 if the model takes any batch."""
    first_axis = onnx.load(quantized).graph.input[0].type.tensor_type.shape.dim[0]
    texts = []
    for batch in (1,) if first_axis.dim_value else (1, 32):
        runs = ((source, "--float", "fp16"), (quantized,))
        half, int8 = (octile("bench", *run, "--batch", batch, "--seconds", 0.3, device="cuda") for run in runs)
        ratio = half["median_ms"] / int8["median_ms"]
        texts.append(f"{batch}: {half['median_ms']:.3f} / {int8['median_ms']:.3f} = {ratio:.2f}")
    return "; ".join(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        cases = [(Path(file), recipe) for file, recipe in (model.split("=", 1) for model in args.models)]
        cases.append((export_deeplab(work / "deeplabv3.onnx"), "resize=520x520 divide=255 mean=0.45 std=0.225"))
        print_heading("Model", "Seconds to quantize", "SQNR, dB", "INT8 share", "Batch: FP16 ms / INT8 ms")
        for number, (source, recipe) in enumerate(cases):
            quantized = work / f"{number}.onnx"
            data = ("--data", args.images, "--samples", SAMPLES, "--preprocess", recipe)
            start = time.perf_counter()
            summary: dict[str, Any] = octile("quantize", source, *data, "-o", quantized, may_miss=True, device="cuda")
            seconds = time.perf_counter() - start
            sqnr = min(output["sqnr_db"] for output in summary["outputs"].values())
            share = f"{summary['int8_mac_share']:.0%}"
            print_row(source.stem, f"{seconds:.1f}", f"{sqnr:.1f}", share, speedups(source, quantized))


if __name__ == "__main__":
    main()
