"""MiniLM with only its weights quantized, beside ONNX Runtime's 4-bit and dynamic quantizers.

Every file runs in stock ONNX Runtime, and is judged by the mean cosine of its sentence embeddings with the float ones.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from measure import Array, Tensors, octile, print_heading, print_row
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from transformer_models import MINILM, sentences


def embeddings(model: Path, feeds: list[Tensors]) -> Array:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    sums = np.stack([session.run(None, feed)[0][0].sum(0) for feed in feeds])
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def by_octile(model: Path, output: Path, *options: object) -> None:
    octile("quantize", model, "-o", output, *options, may_miss=True)


def in_blocks(model: Path, output: Path, block: int, symmetric: bool) -> None:
    # It would raise the opset's number, and leave the nodes as they are.
    converted = onnx.version_converter.convert_version(onnx.load(model), 21)
    quantizer = MatMulNBitsQuantizer(
        converted, block_size=block, is_symmetric=symmetric, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def quantizers(calibration: Path) -> dict[str, Callable[[Path, Path], None]]:
    ways: dict[str, Callable[[Path, Path], None]] = {
        "Octile, no samples": by_octile,
        "Octile, `w4`, no samples": lambda *files: by_octile(*files, "--bits", "w4"),
        "Octile, `w4`": lambda *files: by_octile(*files, "--bits", "w4", "--data", calibration),
    }
    for block, symmetric in itertools.product((16, 32, 64), (True, False)):
        ways[f"`MatMulNBitsQuantizer`, {block=}, {symmetric=}"] = partial(in_blocks, block=block, symmetric=symmetric)
    for kind, reduce_range in ((QuantType.QInt8, False), (QuantType.QInt8, True), (QuantType.QUInt8, False)):
        for per_channel in (True, False):
            ways[f"`quantize_dynamic`, {kind}, {reduce_range=}, {per_channel=}"] = partial(
                quantize_dynamic, weight_type=kind, reduce_range=reduce_range, per_channel=per_channel
            )
    return ways


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/, as docs/results.md describes")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy/transformers"), help="keeps the samples")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    calibration = sentences(args.data, "calib", args.work / "minilm-calib", "--model", MINILM)
    evaluation = sentences(args.data, "dev", args.work / "minilm-dev", "--model", MINILM)
    feeds = [
        {name: array.reshape(1, -1) for name, array in np.load(file).items() if name != "labels"}
        for file in sorted(evaluation.iterdir())
    ]
    reference = embeddings(model, feeds)

    print_heading("Quantizer", "Seconds", "MB", "Mean cosine")
    for name, quantize in quantizers(calibration).items():
        output = args.work / "minilm-weights.onnx"
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        quantize(model, output)
        seconds = time.perf_counter() - start
        cosine = (reference * embeddings(output, feeds)).sum(1).mean()
        print_row(name, f"{seconds:.1f}", f"{output.stat().st_size / 1e6:.1f}", f"{cosine:.5f}")


if __name__ == "__main__":
    main()
