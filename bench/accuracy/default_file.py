"""Run models that were quantized on the defaults in ONNX Runtime and OpenVINO, as those come, on this CPU.

Exits with 1 if one of them is more than 1 dB below the result that the file defines.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import imagenet
import numpy as np
import openvino
from huggingface_hub import hf_hub_download
from measure import Array, Tensors, octile, print_heading, print_row, run_onnxruntime, sqnr_db
from tasks import only
from transformer_models import MINILM, made_by, sentences

CLASSIFIERS = {"ResNet-18": "timm/resnet18.a1_in1k", "MobileNetV3-Large": "timm/mobilenetv3_large_100.ra_in1k"}
SAMPLES = 250
TOLERATED_DB = 1.0


def cases(data: Path, work: Path) -> Iterator[tuple[str, Path, tuple[object, ...], list[Tensors]]]:
    """Each model with its name, its options for calibration, and other samples."""
    images = list(islice(imagenet.feeds(data / "imagenet/val.txt"), SAMPLES))
    for name, checkpoint in CLASSIFIERS.items():
        model = made_by("resnet18/export.py", work / f"{name}.onnx", "--model", checkpoint)
        yield name, model, ("--data", data / "imagenet/calib", "--preprocess", "imagenet"), images
    calibration, others = (sentences(data, split, work / split, "--model", MINILM) for split in ("calib", "dev"))
    files = (np.load(others / f"{number}.npz") for number in range(SAMPLES))
    texts = [{name: array for name, array in file.items() if name != "labels"} for file in files]
    yield "MiniLM", Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), ("--data", calibration), texts


def in_onnxruntime(model: Path, feeds: list[Tensors], *, exact: bool) -> Array:
    return np.concatenate([only(outputs).ravel() for outputs in run_onnxruntime(model, feeds, exact=exact)])


def in_openvino(model: Path, feeds: list[Tensors]) -> Array:
    compiled = openvino.Core().compile_model(model, "CPU")
    return np.concatenate([compiled(feed)[0].ravel() for feed in feeds])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/ and imagenet/, as docs/results.md describes")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy/default-file"), help="keeps the models")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    print_heading("Model", "As defined", "ONNX Runtime", "OpenVINO")
    all_hold = True
    for name, model, calibration, feeds in cases(args.data, args.work):
        quantized = args.work / f"{name}.int8.onnx"
        if not quantized.exists():
            octile("quantize", model, *calibration, "-o", quantized)
        reference = in_onnxruntime(model, feeds, exact=True)
        results = [in_onnxruntime(quantized, feeds, exact=exact) for exact in (True, False)]
        defined, *others = (sqnr_db(reference, result) for result in (*results, in_openvino(quantized, feeds)))
        print_row(name, *(f"{decibels:.1f} dB" for decibels in (defined, *others)))
        all_hold &= min(others) >= defined - TOLERATED_DB
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
