"""Quantize each model of the zoo many times, with other samples kept out, and see whether its check can be believed.

Exits with 1 if a draw clearly harms the task without a warning, or if the SQNR on samples that Octile never had lies
in the reported interval in under nine draws of ten.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measure import Array, Tensors, octile, print_heading, print_row, run_onnxruntime
from tasks import TASKS, Task, Verdict
from zoo import Trial, redrawn, write_feeds

LEAST_COVERAGE = 0.9


@dataclass(frozen=True)
class Draw:
    sqnr_db: float  # Of the worst output, as zoo.py gives it.
    int8_share: float
    verdict: Verdict
    warned: bool
    covered: list[bool]  # For each output.


def flat(results: list[Tensors], name: str) -> Array:
    return np.concatenate([result[name].ravel() for result in results]).astype(np.float64)


def true_sqnrs(trial: Trial, quantized: Path, outputs: Tensors) -> dict[str, float]:
    """Against the variance, as Octile takes it, on other samples of the kind that it was given."""
    expected, actual = [trial.reference], [outputs]
    if samples := trial.task.like_calibration:
        expected, actual = (run_onnxruntime(model, samples, exact=True) for model in (trial.model, quantized))
    signals = {name: flat(expected, name) for name in outputs if name not in trial.task.states}
    return {name: 10 * np.log10(x.var() / np.square(x - flat(actual, name)).mean()) for name, x in signals.items()}


def draw(trial: Trial, task: Task, seed: int) -> Draw:
    quantized = trial.folder / "drawn.onnx"
    quantized.unlink(missing_ok=True)
    samples = write_feeds(redrawn(task, seed).calibration, trial.calibration)
    summary = octile("quantize", trial.model, "--data", samples, "-o", quantized, "--no-report", may_miss=True)
    outputs = trial.in_engine(quantized)
    truths = true_sqnrs(trial, quantized, outputs)
    intervals = {name: summary["outputs"][name]["sqnr_interval"] for name in truths}
    verdict = task.judge(trial.reference, outputs)
    sqnr = min(trial.sqnrs(outputs))
    told = [f"{truths[name]:.1f} in {low:.1f} to {high:.1f}?" for name, (low, high) in intervals.items()]
    print(trial.folder.name, seed, f"{sqnr:.2f} dB,", verdict.text, *told, file=sys.stderr)
    covered = [low <= truths[name] <= high for name, (low, high) in intervals.items()]
    return Draw(sqnr, summary["int8_mac_share"], verdict, bool(summary["warnings"]), covered)


def report(name: str, draws: list[Draw]) -> bool:
    sqnrs = [draw.sqnr_db for draw in draws]
    silent = sum(draw.verdict.harmed and not draw.warned for draw in draws)
    covered = int(np.sum([draw.covered for draw in draws], axis=0).min())
    spread = f"{np.mean(sqnrs):.1f} ({min(sqnrs):.1f} to {max(sqnrs):.1f})"
    share = f"{np.mean([draw.int8_share for draw in draws]):.0%}"
    holds, warned = sum(draw.verdict.holds for draw in draws), sum(draw.warned for draw in draws)
    print_row(name, spread, share, holds, sum(draw.verdict.harmed for draw in draws), warned, silent, covered)
    return silent == 0 and covered >= LEAST_COVERAGE * len(draws)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for zoo.py")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS, metavar="MODEL")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first draw")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy"), help="keeps the samples and the models")
    args = parser.parse_args()

    print_heading("Model", "SQNR, dB", "INT8 share", "Holds", "Harmed", "Warned", "Harmed silently", "In the interval")
    all_hold = True
    for name in args.only:
        task = TASKS[name](args.data)
        if task.calibration:
            trial = Trial(args.data / "models" / name / "model.onnx", task, args.work / name)
            all_hold &= report(name, [draw(trial, task, args.first + number) for number in range(args.draws)])
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
