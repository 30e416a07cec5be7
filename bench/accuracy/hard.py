"""Quantize six models that INT8 harms, with Octile and with three other quantizers.

Each figure is the SQNR of the worst output against its variance, on evaluation samples. Octile's is the median of some
draws of the kept-out samples. The peers need `pip install nncf aimet-onnx`.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import peer
from hard_tasks import EXPORTED
from measure import Tensors, joined, octile, print_heading, print_row
from onnxruntime.quantization import QuantType
from tasks import TASKS
from zoo import Trial, redrawn, write_feeds

MODELS = ("fastestdet", "ppocr_rec_en", *EXPORTED)
TRANSFORMERS = ("dinov2_small", "wav2vec2_base", "detr_resnet50")
OCTILE_FLAGS = {"default": (), "int8": ("--override", "*=int8"), "w8a16": ("--bits", "w8a16")}


def least_sqnr_db(trial: Trial, outputs: Tensors) -> float:
    ratios = (x.var() / np.square(x - outputs[name]).mean() for name, x in trial.reference.items())
    return float(10 * np.log10(min(ratios)))


def by_octile(trial: Trial, form: str, seeds: list[int], device: str) -> list[str]:
    draws = []
    for seed in seeds:
        quantized = trial.folder / f"{form}-{seed}.onnx"
        data = write_feeds(redrawn(trial.task, seed).calibration, trial.calibration)
        flags = ("--data", data, "-o", quantized, "--no-report", *OCTILE_FLAGS[form])
        summary = octile("quantize", trial.model, *flags, may_miss=True, device=device)
        outputs = trial.in_engine(quantized)
        size = summary["quantized_bytes"] / summary["float_bytes"]
        verdict = trial.task.judge(trial.reference, outputs).text
        draws.append((least_sqnr_db(trial, outputs), f"{summary['int8_mac_share']:.0%}", f"{size:.0%}", verdict))
        print(trial.folder.name, form, f"draw {seed}:", *draws[-1], file=sys.stderr, flush=True)
    sqnr, *rest = statistics.median_low(draws)
    return [f"{sqnr:.1f}", *rest]


def prepared(trial: Trial) -> onnx.ModelProto:
    file = trial.folder / "prepared.onnx"
    peer.preprocess(trial.model, file, optimize=True)
    return onnx.load(file)


def by_onnxruntime(trial: Trial, calibrator: str, levels: QuantType) -> Tensors:
    feeds = trial.task.calibration
    return trial.in_onnxruntime(
        peer.quantize_static(trial.model, feeds, calibrator, trial.folder, activation_type=levels)
    )


def by_nncf(trial: Trial) -> Tensors:
    import nncf

    nncf.disable_logging()
    feeds, file = trial.task.calibration, trial.folder / "nncf.onnx"
    kind = nncf.ModelType.TRANSFORMER if trial.model.stem in TRANSFORMERS else None
    settings = {"preset": nncf.QuantizationPreset.MIXED, "subset_size": len(feeds), "model_type": kind}
    onnx.save(nncf.quantize(prepared(trial), nncf.Dataset(feeds), **settings), file)
    return trial.in_onnxruntime(file)


def by_aimet(trial: Trial, bits: int) -> Tensors:
    from aimet_onnx.quantsim import QuantizationSimModel

    feeds = trial.task.calibration
    simulator = QuantizationSimModel(prepared(trial), activation_type=f"int{bits}", dummy_input=feeds[0])
    simulator.compute_encodings(feeds)
    names = list(trial.reference)
    return joined([dict(zip(names, simulator.session.run(None, x), strict=True)) for x in trial.task.evaluation])


PEERS: dict[str, Callable[[Trial], Tensors]] = {
    "ort": partial(by_onnxruntime, calibrator="MinMax", levels=QuantType.QUInt8),
    "ort-percentile": partial(by_onnxruntime, calibrator="Percentile", levels=QuantType.QUInt8),
    "nncf": by_nncf,
    "aimet": partial(by_aimet, bits=8),
    "ort16": partial(by_onnxruntime, calibrator="MinMax", levels=QuantType.QUInt16),
    "aimet16": partial(by_aimet, bits=16),
}


def by_peer(trial: Trial, name: str) -> list[str]:
    try:
        outputs = PEERS[name](trial)
    except Exception as error:  # They raise many types, and a failure is one of the results.
        print(f"{trial.folder.name}: {name} failed: {error!r}", file=sys.stderr)
        return ["fails", "", "", ""]
    return [f"{least_sqnr_db(trial, outputs):.1f}", "", "", trial.task.judge(trial.reference, outputs).text]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for zoo.py")
    parser.add_argument("exports", type=Path, help="from export_hard.py")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="MODEL")
    parser.add_argument("--by", nargs="+", choices=[*OCTILE_FLAGS, *PEERS], default=[*OCTILE_FLAGS, *PEERS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4], help="one for each draw")
    parser.add_argument("--device", default="cpu", help="on which Octile quantizes; all models are run on the CPU")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy"), help="keeps the samples and the models")
    args = parser.parse_args()

    print_heading("Model", "Quantizer", "SQNR, dB", "INT8 share", "File", "Task result")
    for name in args.only:
        model = args.exports / f"{name}.onnx" if name in EXPORTED else args.data / "models" / name / "model.onnx"
        trial = Trial(model, (TASKS | EXPORTED)[name](args.data), args.work / name)
        for form in args.by:
            cells = by_peer(trial, form) if form in PEERS else by_octile(trial, form, args.seeds, args.device)
            print_row(name, form, *cells)


if __name__ == "__main__":
    main()
