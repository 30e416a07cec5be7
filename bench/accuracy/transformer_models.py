"""Quantize trained transformers on defaults, and compare their results in Octile's engine with the float models'.

Downloads the checkpoints from Hugging Face and exports them with the scripts in examples/. Exits with 1 if a result
misses its limit below.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import imagenet
import numpy as np
from huggingface_hub import hf_hub_download
from measure import Array, Tensors, joined, octile, print_heading, print_row, run_onnxruntime, sqnr_db, top1
from tasks import Verdict, only

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MIN_INT8_SHARE = 0.85
TEXT_POINTS = 0.5
VIT_POINTS = 1.0
MIN_COSINE = 0.99
VIT_SAMPLES = 128


@dataclass(frozen=True)
class Result:
    cpu_seconds: float
    int8_share: float
    sqnr_db: float
    verdict: Verdict


def made_by(script: str, output: Path, *arguments: object, source: Path | None = None) -> Path:
    """Run one of the examples' scripts, unless an earlier run has left its output."""
    if not output.exists():
        parts = (sys.executable, EXAMPLES / script, *([source] if source else []), output, *arguments)
        subprocess.run([str(part) for part in parts], check=True, stdout=sys.stderr)
    return output


def quantize(model: Path, *data: object) -> tuple[Path, float, float]:
    """The quantized model, the CPU seconds that it took, and its share of multiply-adds in INT8."""
    quantized = model.with_suffix(".int8.onnx")
    quantized.with_suffix(".stats").unlink(missing_ok=True)  # They would spare work that is to be timed.
    start = os.times()
    summary = octile("quantize", model, *data, "-o", quantized)
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return quantized, seconds, summary["int8_mac_share"]


def in_engine(model: Path, *data: object) -> Array:
    """The model's only output. It is kept beside the model until that changes."""
    saved = model.with_suffix(".outputs.npz")
    if not saved.exists() or saved.stat().st_mtime < model.stat().st_mtime:
        octile("run", model, *data, "-o", saved)
    with np.load(saved) as arrays:
        return only(dict(arrays))


def judge_classes(labels: Array, allowed_points: float, reference: Array, actual: Array) -> Verdict:
    before, after = top1(reference, labels), top1(actual, labels)
    text = f"top-1 {after:.2%} (was {before:.2%}); {top1(actual, reference.argmax(-1)):.1%} agree"
    return Verdict(text, round(100 * (before - after), 6) <= allowed_points)


def sentences(data: Path, split: str, output: Path, *arguments: object) -> Path:
    return made_by("text_classifier/samples.py", output, *arguments, source=data / "sst2" / f"{split}.tsv")


def distilbert(exporter: str, data: Path, work: Path) -> Result:
    model = made_by(
        "text_classifier/export_classifier.py", work / f"distilbert-{exporter}.onnx", "--exporter", exporter
    )
    quantized, seconds, share = quantize(model, "--data", sentences(data, "calib", work / "sst2-calib"))
    evaluation = sentences(data, "dev", work / "sst2-dev")
    labels = np.concatenate(
        [np.load(evaluation / f"{i}.npz")["labels"] for i in range(len(list(evaluation.iterdir())))]
    )
    reference, actual = (in_engine(which, "--data", evaluation) for which in (model, quantized))
    return Result(seconds, share, sqnr_db(reference, actual), judge_classes(labels, TEXT_POINTS, reference, actual))


def minilm(data: Path, work: Path) -> Result:
    """Calibrates on sentences of their own lengths, and evaluates on padded ones. An embedding is the tokens' mean."""
    model = work / "minilm.onnx"
    if not model.exists():
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), model)
    calibration = sentences(data, "calib", work / "minilm-calib", "--model", MINILM)
    quantized, seconds, share = quantize(model, "--data", calibration)
    evaluation = sentences(data, "dev", work / "minilm-dev.npz", "--model", MINILM)
    tokens: Tensors = {name: array for name, array in np.load(evaluation).items() if name != "labels"}
    mask = tokens["attention_mask"][..., None]
    feeds = ({name: array[i : i + 1] for name, array in tokens.items()} for i in range(len(mask)))
    reference = only(joined(run_onnxruntime(model, feeds))) * mask
    actual = in_engine(quantized, "--data", evaluation) * mask
    before, after = (sums / np.linalg.norm(sums, axis=1, keepdims=True) for sums in (reference.sum(1), actual.sum(1)))
    cosines = (before * after).sum(1)
    verdict = Verdict(f"mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}", cosines.mean() >= MIN_COSINE)
    return Result(seconds, share, sqnr_db(reference, actual), verdict)


def vit(data: Path, work: Path) -> Result:
    model = made_by("vit/export_vit.py", work / "vit.onnx")
    preprocess = ("--preprocess", "resize=224x224 mean=0.5 std=0.5")
    calibration, evaluation = data / "imagenet/calib.txt", data / "imagenet/val.txt"
    quantized, seconds, share = quantize(model, "--data", calibration, "--samples", VIT_SAMPLES, *preprocess)
    reference, actual = (in_engine(which, "--data", evaluation, *preprocess) for which in (model, quantized))
    verdict = judge_classes(imagenet.labels(evaluation), VIT_POINTS, reference, actual)
    return Result(seconds, share, sqnr_db(reference, actual), verdict)


MODELS: dict[str, Callable[[Path, Path], Result]] = {
    "distilbert-dynamo": partial(distilbert, "dynamo"),
    "distilbert-torchscript": partial(distilbert, "torchscript"),
    "minilm": minilm,
    "vit": vit,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/ and imagenet/, as docs/results.md describes")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="MODEL")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy/transformers"), help="keeps the models")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    print_heading("Model", "Output SQNR, dB", "INT8 share", "Task result", "CPU seconds to quantize", "Holds")
    all_hold = True
    for name in args.only:
        result = MODELS[name](args.data, args.work)
        holds = result.verdict.holds and result.int8_share >= MIN_INT8_SHARE
        cells = (f"{result.sqnr_db:.1f}", f"{result.int8_share:.0%}", result.verdict.text, f"{result.cpu_seconds:.0f}")
        print_row(name, *cells, "yes" if holds else "**no**")
        all_hold &= holds
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
