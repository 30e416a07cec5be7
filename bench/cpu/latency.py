"""Time Octile on the CPU at batch 1, in turns with ONNX Runtime and OpenVINO, and print a Markdown table.

Each tool runs the model that its own quantizer makes. A MODEL is an ONNX file, optionally followed by a colon and a
folder of .npz feeds; without feeds it is calibrated on noise, which does not change the speed. A bare name such as
resnet50 is that torchvision architecture with random weights.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "accuracy"))
os.environ["CI"] = os.environ["NNCF_CI"] = "true"  # Turns off the usage reports of OpenVINO and NNCF.

import numpy as np
import onnx
import onnxruntime
import peer
from measure import Tensors, octile, print_heading, print_row
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

ORT_FORMS: list[dict[str, Any]] = [
    {},
    {"activation_type": QuantType.QUInt8},
    {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator},
]
# Multiply-adds a cycle into 32-bit sums, with two multiplication pipes.
PEAKS = {"avx2": 32, "avxvnni": 64, "avx512vnni": 128, "amx": 1024}
# Measures for about that many seconds, and returns the median in milliseconds.
Timer = Callable[[float], float]


@dataclass(frozen=True)
class Model:
    name: str
    file: Path
    feeds: Path
    folder: Path

    def samples(self, count: int = 8) -> list[Tensors]:
        return [dict(np.load(file)) for file in sorted(self.feeds.glob("*.npz"))[:count]]


def export_torchvision(name: str, file: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    network = torchvision.models.get_model(name)
    for _ in range(3):  # BatchNorm statistics keep the activations of random weights in a usual range.
        network(torch.randn(2, 3, 224, 224))
    torch.onnx.export(network.eval(), (torch.zeros(1, 3, 224, 224),), file, opset_version=17, dynamo=False)


def write_noise(file: Path, feeds: Path) -> None:
    (source,) = onnxruntime.InferenceSession(file).get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in source.shape]
    feeds.mkdir()
    for seed in range(8):
        noise = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
        np.savez(feeds / f"{seed}.npz", **{source.name: noise})  # type: ignore[arg-type]


def open_model(argument: str, work: Path) -> Model:
    path, _, given_feeds = argument.partition(":")
    file = Path(path)
    name = file.parent.name if file.stem == "model" else file.stem
    folder = work / name
    folder.mkdir(parents=True, exist_ok=True)
    if not file.suffix:
        file = folder / "float.onnx"
        if not file.exists():
            export_torchvision(name, file)
    feeds = Path(given_feeds) if given_feeds else folder / "noise"
    if not given_feeds and not feeds.exists():
        write_noise(file, feeds)
    return Model(name, file, feeds, folder)


def timer_of(run: Callable[[], object]) -> Timer:
    def measure(seconds: float) -> float:
        for _ in range(3):
            run()
        times: list[float] = []
        while sum(times) < seconds or len(times) < 5:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    return measure


def onnxruntime_timer(file: Path, feed: Tensors, threads: int) -> Timer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return timer_of(lambda: session.run(None, feed))


def openvino_timer(model: Model, threads: int) -> Timer:
    import nncf
    import openvino

    core, file, feeds = openvino.Core(), model.folder / "nncf.xml", model.samples()
    if not file.exists():
        network = core.read_model(model.file)
        network.reshape({name: list(value.shape) for name, value in feeds[0].items()})
        nncf.disable_logging()
        with contextlib.redirect_stdout(sys.stderr):
            quantized = nncf.quantize(network, nncf.Dataset(feeds), subset_size=len(feeds))
        openvino.save_model(quantized, file, compress_to_fp16=False)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(file, "CPU", settings).create_infer_request()
    request.infer(feeds[0])
    return timer_of(lambda: request.infer(share_outputs=True))


def octile_arguments(model: Model, threads: int, kernels: str) -> list[object]:
    file = model.folder / "octile.onnx"
    if not file.exists():
        # On noise the final check means nothing, and would keep layers in float that the peers quantize.
        rules = ["--override", "*=int8"] if model.feeds == model.folder / "noise" else []
        octile("quantize", model.file, "--data", model.feeds, "-o", file, *rules, may_miss=bool(rules))
    return [file, "--data", model.feeds, "--batch", 1, "--threads", threads, "--kernels", kernels]


def contenders(model: Model, threads: int, args: argparse.Namespace) -> list[tuple[str, Timer]]:
    """By column. Where a column has several, it shows the fastest."""
    arguments, feed = octile_arguments(model, threads, args.kernels), model.samples(1)[0]
    timers: list[tuple[str, Timer]] = [
        ("Octile", lambda seconds: octile("bench", *arguments, "--seconds", seconds)["median_ms"]),
        ("ONNX Runtime FP32", onnxruntime_timer(model.file, feed, threads)),
    ]
    if args.float_peer:
        return timers
    for settings in ORT_FORMS:
        file = peer.quantize_static(model.file, model.samples(), "MinMax", model.folder, **settings)
        timers.append(("ONNX Runtime INT8", onnxruntime_timer(file, feed, threads)))
    if any(node.op_type == "MatMul" for node in onnx.load(model.file, load_external_data=False).graph.node):
        if not (file := model.folder / "dynamic.onnx").exists():
            quantize_dynamic(model.file, file)
        timers.append(("ONNX Runtime INT8", onnxruntime_timer(file, feed, threads)))
    if importlib.util.find_spec("nncf"):
        timers.append(("OpenVINO INT8", openvino_timer(model, threads)))
    return timers


def take_turns(timers: list[tuple[str, Timer]], rounds: int, seconds: float) -> dict[str, float]:
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for (_, timer), own in zip(timers, times, strict=True):
            time.sleep(0.05)  # The last one's threads stop spinning.
            own.append(timer(seconds))
    columns: dict[str, float] = {}
    for (column, _), own in zip(timers, times, strict=True):
        columns[column] = min(columns.get(column, np.inf), statistics.median(own))
    return columns


def clock_ghz(work: Path) -> float:
    program = work / "clock"
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-O2", Path(__file__).with_name("clock.cpp"), "-o", program], check=True
    )
    return float(subprocess.check_output([program]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--kernels", default="auto", help="Octile's instruction set")
    parser.add_argument("--float-peer", action="store_true", help="compare with ONNX Runtime FP32 only")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each contender in each round")
    parser.add_argument("--work", type=Path, default=Path("out/cpu"), help="keeps the models between runs")
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    models = [open_model(argument, args.work) for argument in args.models]
    ghz = clock_ghz(args.work)

    for index, (model, threads) in enumerate(itertools.product(models, args.threads)):
        times = take_turns(contenders(model, threads, args), args.rounds, args.seconds)
        report = octile("inspect", *octile_arguments(model, threads, args.kernels))
        rate = sum(layer["multiply_adds"] for layer in report["layers"]) / (times["Octile"] * ghz * 1e6 * threads)
        peak = next((peak for name, peak in PEAKS.items() if f"({name}," in report["device"]), None)
        if index == 0:
            print(f"{report['device']} at {ghz} GHz; ONNX Runtime {onnxruntime.__version__}; milliseconds\n")
            print_heading("Model", "Threads", *times, "Fastest peer / Octile", "Multiply-adds a cycle and core")
        ratio = min(value for column, value in times.items() if column != "Octile") / times["Octile"]
        cells = [f"{value:.3g}" for value in times.values()]
        print_row(model.name, threads, *cells, f"{ratio:.2f}", f"{rate:.1f}" + (f" of {peak}" if peak else ""))


if __name__ == "__main__":
    main()
