"""Measure the time and memory that quantizing an ImageNet classifier takes, against plain FP32 forward passes.

Exits with 1 if a limit below is passed, or if shuffling the samples changes the model.
"""

import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import imagenet
from measure import OCTILE, print_heading, print_row

FAST_TIME_RATIO = 1.5
DEFAULT_TIME_RATIO = 4
FAST_MEGABYTES = 700
MEMORY_GROWTH = 1.1
REPEATS = 10


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def cost_of(*arguments: object) -> Cost:
    """On one thread, since threads that wait for work would count as CPU time."""
    common = ("--preprocess", "imagenet", "--device", "cpu", "--threads", 1, "--quiet")
    command = [str(part) for part in (OCTILE, *arguments, *common)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def main() -> int:
    original, images, work = imagenet.parse_arguments(__doc__)
    folder = work / "cost"
    shutil.rmtree(folder, ignore_errors=True)  # Saved statistics would spare the work that is to be timed.
    folder.mkdir(parents=True)

    listing = images / "calib.txt"
    lines = [f"{(images / 'calib' / file).resolve()} {label}\n" for file, label in imagenet.read_list(listing)]
    (folder / "shuffled.txt").write_text("".join(random.Random(0).sample(lines, len(lines))))
    (folder / "repeated.txt").write_text("".join(lines * REPEATS))

    print_heading("Job", "Samples", "Seconds", "CPU seconds", "CPU time over the passes'", "Peak MB")
    passes = cost_of("run", original, "--data", listing, "-o", folder / "outputs.npz")

    def report(job: str, samples: int, cost: Cost) -> Cost:
        ratio = cost.cpu_seconds / passes.cpu_seconds * len(lines) / samples
        print_row(
            job, samples, f"{cost.seconds:.0f}", f"{cost.cpu_seconds:.0f}", f"{ratio:.2f}", f"{cost.megabytes:.0f}"
        )
        return cost

    def quantize(name: str, data: Path, *options: str) -> Cost:
        return cost_of("quantize", original, "--data", data, "-o", folder / f"{name}.onnx", *options)

    report("FP32 forward passes (`octile run`)", len(lines), passes)
    entropy = ("--calibrator", "entropy", "--effort", "fast")
    job = f"`{' '.join(entropy)}`"
    fast = report(job, len(lines), quantize("fast", listing, *entropy))
    report(f"{job}, shuffled", len(lines), quantize("shuffled", folder / "shuffled.txt", *entropy))
    many = report(job, REPEATS * len(lines), quantize("repeated", folder / "repeated.txt", *entropy))
    default = report("Defaults", len(lines), quantize("default", listing))
    identical = (folder / "fast.onnx").read_bytes() == (folder / "shuffled.onnx").read_bytes()
    print(f"\nShuffled samples give {'the same' if identical else 'a different'} file.")

    in_time = all(
        cost.cpu_seconds <= ratio * passes.cpu_seconds
        for cost, ratio in ((fast, FAST_TIME_RATIO), (default, DEFAULT_TIME_RATIO))
    )
    in_memory = fast.megabytes <= FAST_MEGABYTES and many.megabytes < MEMORY_GROWTH * fast.megabytes
    return 0 if identical and in_time and in_memory else 1


if __name__ == "__main__":
    sys.exit(main())
