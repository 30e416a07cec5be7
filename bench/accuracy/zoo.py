"""Quantize eight third-party models on defaults, and check that they still do their tasks.

Prints each one's output SQNR, share of multiply-adds in INT8 and task result, in Octile's engine and in ONNX Runtime,
beside the best of quantize_static's calibrators. Exits with 1 if a command fails or a task result does not hold.
"""

import argparse
import dataclasses
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import peer
from measure import Array, Tensors, joined, octile, print_heading, print_row, run_onnxruntime, sqnr_db
from tasks import TASKS, Task


def write_feeds(feeds: list[Tensors], folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:05}.npz", allow_pickle=False, **feed)
    return folder


def redrawn(task: Task, seed: int) -> Task:
    """Moves the calibration values by a millionth. Octile picks samples by their hash, so it then keeps out others."""
    rng = np.random.default_rng(seed)

    def nudged(value: Array) -> Array:
        if value.dtype != np.float32:
            return value
        return np.asarray(value * (1 + 1e-6 * rng.standard_normal(value.shape)), np.float32)

    calibration = [{name: nudged(value) for name, value in feed.items()} for feed in task.calibration]
    return dataclasses.replace(task, calibration=calibration)


class Trial:
    """One model with its task, and the folder for its samples and quantized forms."""

    def __init__(self, model: Path, task: Task, folder: Path) -> None:
        self.model, self.task, self.folder = model, task, folder
        self.calibration = write_feeds(task.calibration, folder / "calibration")
        self.evaluation = write_feeds(task.evaluation, folder / "evaluation")
        self.reference = self.in_onnxruntime(model)

    def in_onnxruntime(self, model: Path) -> Tensors:
        return joined(run_onnxruntime(model, self.task.evaluation, self.task.states, exact=True))

    def in_engine(self, model: Path) -> Tensors:
        outputs = self.folder / "outputs.npz"
        states = [f"--state={output}:{state}" for output, state in self.task.states.items()]
        octile("run", model, "--data", self.evaluation, "-o", outputs, *states)
        with np.load(outputs) as arrays:
            return {name: arrays[name].reshape(value.shape) for name, value in self.reference.items()}

    def int8_share(self, model: Path) -> float:
        feed = self.task.evaluation[0]
        shapes = [f"--shape={name}:{'x'.join(map(str, value.shape))}" for name, value in feed.items() if value.ndim]
        return float(octile("inspect", model, *shapes)["int8_mac_share"])

    def sqnrs(self, outputs: Tensors) -> list[float]:
        return [sqnr_db(value, outputs[name]) for name, value in self.reference.items() if name not in self.task.states]

    def report(self, title: str, model: Path, outputs: Tensors) -> bool:
        verdict = self.task.judge(self.reference, outputs)
        share = self.int8_share(model)
        holds = verdict.holds and share >= self.task.min_int8_share
        sqnrs = ", ".join(f"{sqnr:.1f}" for sqnr in self.sqnrs(outputs))
        print_row(self.folder.name, title, sqnrs, f"{share:.0%}", verdict.text, "yes" if holds else "**no**")
        return holds

    def report_octile(self) -> bool:
        if not self.task.calibration:
            return self.report("Already Q/DQ, in the engine", self.model, self.in_engine(self.model))
        quantized = self.folder / "octile.onnx"
        octile("quantize", self.model, "--data", self.calibration, "-o", quantized)
        onnx.checker.check_model(quantized, full_check=True)
        in_engine = self.report("Octile, in its engine", quantized, self.in_engine(quantized))
        return self.report("Octile, in ONNX Runtime", quantized, self.in_onnxruntime(quantized)) and in_engine

    def report_peer(self) -> None:
        """Reports the calibrator with the best SQNR on the evaluation samples, a choice that favours the peer."""
        results = []
        for calibrator in peer.CALIBRATORS:
            try:
                model = peer.quantize_static(self.model, self.task.calibration, calibrator, self.folder)
                results.append((f"`quantize_static`, {calibrator}", model, self.in_onnxruntime(model)))
            except Exception as error:  # It raises many types, and a failure is one of the results.
                print(f"{self.folder.name}: quantize_static with {calibrator} failed: {error!r}", file=sys.stderr)
        if results:
            self.report(*max(results, key=lambda result: min(self.sqnrs(result[2]))))
        else:
            print_row(self.folder.name, "`quantize_static`", "", "", "fails with every calibrator", "**no**")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds models/, imagenet/ and cifar10/, as docs/results.md describes")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS, metavar="MODEL")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy"), help="keeps the samples and the models")
    parser.add_argument("--no-peer", action="store_true", help="leave quantize_static out")
    parser.add_argument("--redraw", type=int, metavar="SEED", help="have Octile keep out other calibration samples")
    args = parser.parse_args()

    print_heading("Model", "Quantizer", "Output SQNR, dB", "INT8 share", "Task result", "Holds")
    all_hold = True
    for name in args.only:
        task = TASKS[name](args.data)
        if args.redraw is not None:
            task = redrawn(task, args.redraw)
        trial = Trial(args.data / "models" / name / "model.onnx", task, args.work / name)
        try:
            all_hold &= trial.report_octile()
            if trial.task.calibration and not args.no_peer:
                trial.report_peer()
        except RuntimeError as error:
            print(f"{name}: {error}", file=sys.stderr)
            all_hold = False
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
