"""Run an ImageNet classifier, quantized for the `ort` and `openvino` targets, in those runtimes on one thread.

Prints which convolutions really run in INT8, the latency and the accuracy, beside quantize_static's forms. Exits with
1 if a convolution of Octile's runs in float, or if ONNX Runtime runs one of its own quantizer's forms faster. That is
for `--effort fast`: the default may give up some speed for accuracy.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import imagenet
import numpy as np
import onnx
import onnxruntime
import openvino
import peer
from measure import Array, Tensors, octile, print_heading, print_row, sqnr_db, top1
from onnxruntime.quantization import QuantFormat, QuantType

PEER_FORMS: dict[str, dict[str, object]] = {
    "int8 (its default)": {},
    "uint8": {"activation_type": QuantType.QUInt8},
    "uint8, 7-bit weights": {"activation_type": QuantType.QUInt8, "reduce_range": True},
    "uint8, QLinear": {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator},
}
EFFORTS = ("fast", "default")
ROUNDS = 60
TIMING_NOISE = 0.02


@dataclass(frozen=True)
class Loaded:
    run: Callable[[Tensors], Array]
    logits: Array
    int8_convolutions: int
    float_convolutions: int


def in_onnxruntime(model: Path, evaluation: Path, folder: Path) -> Loaded:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    kernels = [
        node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node if "Conv" in node.op_type
    ]
    int8 = kernels.count("QLinearConv")
    logits = imagenet.logits(model, evaluation, folder)
    return Loaded(lambda feed: session.run(None, feed)[0], logits, int8, len(kernels) - int8)


def in_openvino(model: Path, evaluation: Path) -> Loaded:
    core = openvino.Core()
    network = core.read_model(model)
    network.reshape([1, 3, 224, 224])
    compiled = core.compile_model(network, "CPU", {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False})
    layers = [layer.get_rt_info() for layer in compiled.get_runtime_model().get_ops()]
    types = [
        layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) == "Convolution"
    ]
    int8 = types.count("u8") + types.count("i8")
    logits = np.concatenate([compiled(feed)[0] for feed in imagenet.feeds(evaluation)])
    return Loaded(lambda feed: compiled(feed)[0], logits, int8, len(types) - int8)


def median_milliseconds(models: list[Loaded], feed: Tensors) -> list[float]:
    """The models take turns, and the clock is CPU time, so that other load on the machine favours none."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(ROUNDS):
        for model, own in zip(models, times, strict=True):
            start = time.process_time()
            model.run(feed)
            own.append(1000 * (time.process_time() - start))
    return [statistics.median(own) for own in times]


def main() -> int:
    original, images, folder = imagenet.parse_arguments(__doc__)
    evaluation = images / "val.txt"

    def quantized(target: str, effort: str) -> Path:
        output = folder / f"octile-{target}-{effort}.onnx"
        data = ("--data", images / "calib", "--preprocess", "imagenet", "--statistics", folder / "targets.stats")
        octile("quantize", original, *data, "--effort", effort, "--target", target, "-o", output)
        return output

    calibration = list(imagenet.feeds(images / "calib.txt"))
    models = {"FP32": original}
    for form, settings in PEER_FORMS.items():
        model = peer.quantize_static(original, calibration, "MinMax", folder, **settings)
        models[f"`quantize_static`, {form}"] = model
    models |= {f"`--target ort --effort {effort}`": quantized("ort", effort) for effort in EFFORTS}
    rows = {("ONNX Runtime", name): in_onnxruntime(model, evaluation, folder) for name, model in models.items()}
    for effort in EFFORTS:
        rows["OpenVINO", f"`--target openvino --effort {effort}`"] = in_openvino(
            quantized("openvino", effort), evaluation
        )
    latencies = dict(zip(rows, median_milliseconds(list(rows.values()), calibration[0]), strict=True))

    print(f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__}\n")
    print_heading("Runtime", "Model", "INT8 convolutions", "Float convolutions", "ms", "Top-1", "Logit SQNR")
    labels, reference = imagenet.labels(evaluation), rows["ONNX Runtime", "FP32"].logits
    for key, row in rows.items():
        accuracy = (
            f"{top1(row.logits, labels):.1%}",
            "" if key[1] == "FP32" else f"{sqnr_db(reference, row.logits):.1f} dB",
        )
        print_row(*key, row.int8_convolutions, row.float_convolutions, f"{latencies[key]:.1f}", *accuracy)

    fastest_peer = min(latency for (_, name), latency in latencies.items() if "quantize_static" in name)
    as_fast = latencies["ONNX Runtime", "`--target ort --effort fast`"] <= fastest_peer * (1 + TIMING_NOISE)
    all_int8 = all(row.float_convolutions == 0 for (_, name), row in rows.items() if "--effort fast" in name)
    return 0 if as_fast and all_int8 else 1


if __name__ == "__main__":
    sys.exit(main())
