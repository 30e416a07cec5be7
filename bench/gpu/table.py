"""Time Octile beside the FP16 baselines on this GPU, and print the GPU tables of docs/performance.md.

    table.py [CASE ...] [--quick] [--baselines FILE] [--work DIR]

A CASE is model:batch, as in baselines.py. Every timed engine runs with the fallback off and is compared with the CPU
engine on the same samples. All cases take about eleven minutes, most of it in torch.compile. --quick is passed on to
baselines.py; --baselines takes the times that baselines.py --json wrote on this GPU instead of measuring them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

HERE = Path(__file__).resolve().parent
OCTILE = os.environ.get("OCTILE", HERE.parents[1] / "build/bin/octile")
RESNETS = [f"resnet{depth}:{batch}" for depth in (18, 50) for batch in (1, 32, 128)]
CASES = [*RESNETS, "mobilenet_v2:1", "mobilenet_v2:128", "autoencoder:8", "detector:8"]

# An H100 SXM's measured ceilings, per millisecond.
MULTIPLY_ADDS = {"int8": 974e9, "fp16": 487e9, "fp32": 30e9}
BYTES = 3.0e9


@dataclass(frozen=True)
class Engine:
    title: str
    suffix: str  # Of its model file.
    flags: tuple[str, ...] = ()


INT8 = Engine("INT8", "int8.onnx")
FLOAT_RESIDUALS = Engine("INT8, float residuals", "weighted.onnx")
MMA_SYNC = Engine("INT8, mma.sync", "int8.onnx", ("--kernels", "sm80"))
FP16 = Engine("FP16", "onnx", ("--float", "fp16"))


def engines_of(case: str) -> list[Engine]:
    wanted = {INT8: True, FLOAT_RESIDUALS: case.startswith("resnet18"), FP16: case in RESNETS}
    wanted[MMA_SYNC] = case in RESNETS and case.endswith(":32")
    return [engine for engine, is_wanted in wanted.items() if is_wanted]


def output_of(*command: object, worst_status: int = 0) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    if not 0 <= result.returncode <= worst_status:
        sys.exit(f"{' '.join(map(str, command))} ended with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def octile(*arguments: object) -> dict[str, Any]:
    return json.loads(output_of(OCTILE, *arguments, "--json"))


def file_of(work: Path, case: str, suffix: str) -> Path:
    return work / f"{case.replace(':', '-')}.{suffix}"


def keep_weighted_pairs_only(source: Path, target: Path) -> None:
    """Let every operator without weights read the float tensor, as toolkits that wrap only layers leave a model."""
    model = onnx.load(source)
    quantized = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    pairs = [node for node in model.graph.node if node.op_type == "DequantizeLinear" and node.input[0] in quantized]
    floats = {node.output[0]: quantized[node.input[0]] for node in pairs}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "Gemm", "MatMul"):
            node.input[:] = [floats.get(name, name) for name in node.input]
    onnx.save(model, target)


def prepare(work: Path, case: str, flags: list[str]) -> None:
    """Export and quantize the case, and save the CPU engine's outputs for each of its models."""
    # Cases run side by side here, so these times are dropped. The run leaves compiled kernels in PyTorch's cache.
    unshared_tuning = ("TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE=0", "TORCHINDUCTOR_COMPILE_THREADS=3", "OMP_NUM_THREADS=2")
    output_of("env", *unshared_tuning, sys.executable, HERE / "baselines.py", case, "--export", work, *flags)
    data = ("--data", file_of(work, case, "npz"))
    quantized = file_of(work, case, INT8.suffix)
    # Random weights amplify rounding noise. The quantizer would repair that with float layers, and now only warns.
    settings = ("--effort", "fast", "--calibrator", "minmax", "--samples", 8, "--override", "*=int8", "--threads", 2)
    output_of(OCTILE, "quantize", file_of(work, case, "onnx"), *data, "-o", quantized, *settings, worst_status=1)
    if FLOAT_RESIDUALS in engines_of(case):
        keep_weighted_pairs_only(quantized, file_of(work, case, FLOAT_RESIDUALS.suffix))
    for suffix in {engine.suffix for engine in engines_of(case)}:
        octile(
            "run",
            file_of(work, case, suffix),
            *data,
            "--device",
            "cpu",
            "--threads",
            2,
            "-o",
            file_of(work, case, f"{suffix}.npz"),
        )
    print("Prepared", case, file=sys.stderr)


def sqnr_db(reference: Path, actual: Path) -> float:
    signal, other = (
        np.concatenate([array.ravel() for array in np.load(file).values()]) for file in (reference, actual)
    )
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.square(signal, dtype=float).sum() / np.square(signal - other, dtype=float).sum()))


def measure(work: Path, case: str, engine: Engine, baseline_ms: float) -> list[str]:
    built, outputs = work / "timed.engine", work / "timed.npz"
    flags = ("--device", "cuda", "--strict", *engine.flags)
    octile("build", file_of(work, case, engine.suffix), "-o", built, *flags)
    timing = octile("bench", built, "--seconds", 0.5, *flags)
    report = octile("inspect", built, *flags)
    octile("run", built, "--data", file_of(work, case, "npz"), "-o", outputs, *flags)
    roofline_ms = sum(
        max(layer["multiply_adds"] / MULTIPLY_ADDS[layer["precision"]], layer["bytes"] / BYTES)
        for layer in report["layers"]
    )
    return [
        *case.split(":"),
        engine.title,
        f"{baseline_ms:.3f}",
        f"{timing['median_ms']:.3f}",
        f"{baseline_ms / timing['median_ms']:.2f}",
        f"{timing['samples_per_s']:,.0f}",
        f"{timing['median_ms'] / roofline_ms:.1f}",
        f"{report['int8_mac_share']:.0%}",
        f"{sqnr_db(file_of(work, case, f'{engine.suffix}.npz'), outputs):.0f}",
    ]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--baselines", type=Path)
    parser.add_argument("--work", type=Path, help="keeps the models here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = args.work or Path(scratch)
        flags = ["--no-timing"] if args.baselines else ["--quick"] * args.quick
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda case: prepare(work, case, flags), args.cases))
        times = args.baselines or work / "baselines.json"
        if not args.baselines:
            command = [sys.executable, HERE / "baselines.py", *args.cases, "--json", times, *flags]
            subprocess.run(command, stdout=sys.stderr, check=True)
        titles = ["Model", "Batch", "Engine", "Baseline ms", "Octile ms", "Ratio", "Images/s", "Time / roofline"]
        titles += ["INT8 share", "SQNR to CPU, dB"]
        print_row(titles)
        print_row(["---"] * len(titles))
        baseline_ms = json.loads(times.read_text())
        for case in args.cases:
            for engine in engines_of(case):
                print_row(measure(work, case, engine, baseline_ms[case]))


if __name__ == "__main__":
    main()
