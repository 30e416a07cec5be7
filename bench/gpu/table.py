"""Time Octile beside the FP16 baselines on this GPU, and print the GPU tables of docs/results.md.

    table.py [CASE ...] [--quick] [--baselines FILE] [--work DIR]

A CASE is model:batch, as in baselines.py. Every timed engine runs with the fallback off and is compared with the CPU
engine on the same samples. All cases take about twenty minutes, most of it in torch.compile. --quick is passed on to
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

sys.path.append(str(Path(__file__).resolve().parents[1] / "accuracy"))

import numpy as np
from forms import add_smoothing, keep_weighted_pairs_only
from measure import Array, octile, print_heading, print_row, sqnr_db

HERE = Path(__file__).resolve().parent
TRANSFORMERS = ("bert", "vit")
SEQUENCES = [f"{name}:{batch}" for name in (*TRANSFORMERS, "lstm512", "lstm1024") for batch in (1, 32)]
RESNETS = [f"resnet{depth}:{batch}" for depth in (18, 50) for batch in (1, 32, 128)]
CASES = [*RESNETS, "mobilenet_v2:1", "mobilenet_v2:128", "autoencoder:8", "detector:8", *SEQUENCES]

# An H100 SXM's measured ceilings, per millisecond.
MULTIPLY_ADDS = {"int8": 974e9, "fp16": 487e9, "fp32": 30e9}
BYTES = 3.0e9


@dataclass(frozen=True)
class Engine:
    title: str
    suffix: str  # Of its model file.
    flags: tuple[str, ...] = ()
    data: str = "npz"  # The suffix of its samples.


INT8 = Engine("INT8", "int8.onnx")
FLOAT_RESIDUALS = Engine("INT8, float residuals", "weighted.onnx")
MMA_SYNC = Engine("INT8, mma.sync", "int8.onnx", ("--kernels", "sm80"))
HALF_REST = Engine("INT8, FP16", "int8.onnx", ("--float", "fp16"))
MASKED = Engine("INT8, FP16, masked", "masked.int8.onnx", ("--float", "fp16"), "masked.npz")
FP16 = Engine("FP16", "onnx", ("--float", "fp16"))


def engines_of(case: str) -> list[Engine]:
    if case in SEQUENCES:
        return [HALF_REST, *[MASKED] * case.startswith("bert"), INT8]
    wanted = {INT8: True, FLOAT_RESIDUALS: case.startswith("resnet18"), FP16: case in RESNETS}
    wanted[MMA_SYNC] = case in RESNETS and case.endswith(":32")
    return [engine for engine, is_wanted in wanted.items() if is_wanted]


def file_of(work: Path, case: str, suffix: str) -> Path:
    return work / f"{case.replace(':', '-')}.{suffix}"


def quantize(source: Path, data: Path, target: Path) -> None:
    # Random weights amplify rounding noise. The quantizer would repair that with float layers, and now only warns.
    settings = ("--effort", "fast", "--calibrator", "minmax", "--override", "*=int8", "--threads", 2, "--no-report")
    few: tuple[object, ...] = () if source.name.startswith("lstm") else ("--samples", 8)
    octile("quantize", source, "--data", data, "-o", target, *settings, *few, may_miss=True)


def prepare(work: Path, case: str, flags: list[str]) -> None:
    """Export and quantize the case, and save the CPU engine's outputs for each of its models."""
    # Cases run side by side here, so these times are dropped. The run leaves compiled kernels in PyTorch's cache.
    unshared_tuning = {"TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "3"}
    command: list[str | Path] = [sys.executable, HERE / "baselines.py", case, "--export", work, *flags]
    subprocess.run(
        command, env=os.environ | unshared_tuning | {"OMP_NUM_THREADS": "2"}, stdout=subprocess.DEVNULL, check=True
    )
    engines = engines_of(case)
    quantize(file_of(work, case, "onnx"), file_of(work, case, "npz"), file_of(work, case, INT8.suffix))
    if FLOAT_RESIDUALS in engines:
        keep_weighted_pairs_only(file_of(work, case, INT8.suffix), file_of(work, case, FLOAT_RESIDUALS.suffix))
    if MASKED in engines:
        quantize(*(file_of(work, case, suffix) for suffix in ("masked.onnx", MASKED.data, MASKED.suffix)))
    for suffix, data in {(engine.suffix, engine.data) for engine in engines}:
        if case.startswith(TRANSFORMERS):
            add_smoothing(file_of(work, case, suffix))
        files = ("--data", file_of(work, case, data), "-o", file_of(work, case, f"{suffix}.npz"))
        octile("run", file_of(work, case, suffix), *files, "--threads", 2)
    print("Prepared", case, file=sys.stderr)


def all_values(file: Path) -> Array:
    return np.concatenate([array.ravel() for array in np.load(file).values()])


def measure(work: Path, case: str, engine: Engine, baseline_ms: float) -> list[str]:
    built, outputs = work / "timed.engine", work / "timed.npz"
    flags = ("--strict", *engine.flags)
    octile("build", file_of(work, case, engine.suffix), "-o", built, *flags, device="cuda")
    timing = octile("bench", built, "--seconds", 0.5, *flags, device="cuda")
    report = octile("inspect", built, *flags, device="cuda")
    octile("run", built, "--data", file_of(work, case, engine.data), "-o", outputs, *flags, device="cuda")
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
        f"{sqnr_db(all_values(file_of(work, case, f'{engine.suffix}.npz')), all_values(outputs)):.0f}",
    ]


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
        print_heading(*titles)
        baseline_ms = json.loads(times.read_text())
        for case in args.cases:
            for engine in engines_of(case):
                print_row(*measure(work, case, engine, baseline_ms[case]))


if __name__ == "__main__":
    main()
