"""Time an LSTM with random weights in Octile and in ONNX Runtime, in turns, and print a Markdown table.

A CASE is WIDTH:BATCH, and a sequence has 128 positions. The last two columns are the SQNR of Octile's engine against
ONNX Runtime, on the model that Octile wrote and on the float one.
"""

import argparse
import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "accuracy"))

import numpy as np
import onnx
from latency import Timer, onnxruntime_timer, take_turns
from measure import octile, print_heading, print_row, run_onnxruntime, sqnr_db
from onnxruntime.quantization import quantize_dynamic

LENGTH = 128


def write_lstm(file: Path, width: int, batch: int) -> None:
    """Draws the weights as PyTorch initializes them."""
    rng = np.random.default_rng(0)
    shapes = {"w": (1, 4 * width, width), "r": (1, 4 * width, width), "b": (1, 8 * width)}
    weights = [
        onnx.numpy_helper.from_array((rng.uniform(-1, 1, shape) / width**0.5).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (LENGTH, batch, width))
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (LENGTH, 1, batch, width))
    node = onnx.helper.make_node("LSTM", ["x", *shapes], ["y"], "lstm", hidden_size=width)
    graph = onnx.helper.make_graph([node], "lstm", [x], [y], weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), file)


def prepare(folder: Path, width: int, batch: int) -> None:
    """Writes the three models, a sequence to calibrate on and another to measure with."""
    for seed, name in enumerate(("calibration", "evaluation"), start=1):
        (folder / name).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(seed).standard_normal((LENGTH, batch, width), dtype=np.float32)
        np.savez(folder / name / "0.npz", x=noise)
    source = folder / "float.onnx"
    write_lstm(source, width, batch)
    quantize_dynamic(source, folder / "dynamic.onnx")
    octile("quantize", source, "--data", folder / "calibration", "--effort", "fast", "-o", folder / "octile.onnx")


def measure_case(folder: Path, threads: int, args: argparse.Namespace) -> list[str]:
    feed = dict(np.load(folder / "evaluation/0.npz"))
    engine = [folder / "octile.onnx", "--data", folder / "evaluation", "--threads", threads, "--strict"]
    timers: list[tuple[str, Timer]] = [
        ("octile", lambda seconds: octile("bench", *engine, "--seconds", seconds)["median_ms"]),
        *((name, onnxruntime_timer(folder / f"{name}.onnx", feed, threads)) for name in ("float", "dynamic")),
    ]
    times = take_turns(timers, args.rounds, args.seconds)
    octile("run", *engine, "-o", folder / "outputs.npz")
    actual = np.load(folder / "outputs.npz")["y"]
    expected = [run_onnxruntime(folder / f"{name}.onnx", [feed], exact=True)[0]["y"] for name in ("octile", "float")]
    ratio = min(times["float"], times["dynamic"]) / times["octile"]
    return [*(f"{ms:.3g}" for ms in times.values()), f"{ratio:.2f}", *(f"{sqnr_db(y, actual):.1f}" for y in expected)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["512:1", "512:32", "1024:1", "1024:32"], metavar="CASE")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each contender in each round")
    parser.add_argument("--work", type=Path, default=Path("out/recurrent"), help="keeps the models between runs")
    args = parser.parse_args()

    peers = ("ONNX Runtime FP32, ms", "ONNX Runtime dynamic INT8, ms", "Fastest peer / Octile")
    print_heading("Width:batch", "Threads", "Octile, ms", *peers, "Same model, dB", "Float model, dB")
    for case, threads in itertools.product(args.cases, args.threads):
        width, batch = map(int, case.split(":"))
        folder = args.work / f"{width}-{batch}"
        if not (folder / "octile.onnx").exists():
            prepare(folder, width, batch)
        print_row(case, threads, *measure_case(folder, threads, args))


if __name__ == "__main__":
    main()
