"""Take five models through the vendors' own tools, by the commands that Octile prints, and beside their own quantizers.

Needs `make vendor-tools`. Prints the SQNR of each model's worst output: as Octile's file predicts it, in the vendor's
simulator, and there after the vendor's own quantizer on the same samples.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import imagenet
import numpy as np
from measure import Tensors, joined, octile, print_heading, print_row, run_onnxruntime, sqnr_db
from tasks import TASKS, photographs

ROOT = Path(__file__).resolve().parents[2]
TOOLS = {"rknn": "rknn", "rv": "rknn", "qnn": "qnn", "snpe": "aimet", "trt": "modelopt"}
CALIBRATION_SAMPLES = 128


def run_in(tool: str, line: str) -> None:
    """With that vendor's Python. PyTorch needs its environment's C++ library, whatever was imported before it."""
    environment = os.environ | {
        "PATH": f"{ROOT}/.env/vendors/{tool}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{ROOT}/.env/python/lib",
        "PYTHONPATH": f"{ROOT}/src/targets/scripts",
    }
    result = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{line} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")


class Trial:
    def __init__(self, model: Path, calibration: list[Tensors], evaluation: list[Tensors], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.model, self.evaluation, self.folder = model, evaluation, folder
        for name, feeds in (("calibration", calibration), ("evaluation", evaluation)):
            np.savez(folder / f"{name}.npz", allow_pickle=False, **joined(feeds))
        self.reference = joined(run_onnxruntime(model, evaluation))

    def worst_sqnr(self, outputs: Tensors) -> float:
        return min(sqnr_db(value, outputs[name]) for name, value in self.reference.items())

    def sqnr_of(self, model: Path) -> float:
        return self.worst_sqnr(joined(run_onnxruntime(model, self.evaluation, exact=True)))

    def simulated(self, tool: str, command: str) -> float:
        results = self.folder / "results.npz"
        run_in(tool, f"{command} --simulate {shlex.join(map(str, (self.folder / 'evaluation.npz', results)))}")
        with np.load(results) as arrays:
            return self.worst_sqnr(dict(arrays))

    def with_octile(self, target: str) -> tuple[float, float, float]:
        """The share of multiply-adds in INT8, the prediction and the vendor's result."""
        output = self.folder / f"{target}.onnx"
        flags = ("--target", target, "--no-report", "--statistics", self.folder / "statistics")
        result = octile("quantize", self.model, "--data", self.folder / "calibration.npz", "-o", output, *flags)
        command = shlex.join(shlex.split(result["next_steps"][-1], comments=True))
        if target != "trt":
            return result["int8_mac_share"], self.sqnr_of(output), self.simulated(TOOLS[target], command)
        run_in("modelopt", command)
        return result["int8_mac_share"], self.sqnr_of(output), self.sqnr_of(output.with_suffix(".modelopt.onnx"))

    def with_own_quantizer(self, tool: str) -> float:
        """Later runs find the figure in the folder."""
        kept = self.folder / f"own-{tool}.txt"
        if not kept.exists():
            script = Path(__file__).with_name("own_quantizers.py")
            words = (
                "python",
                script,
                self.model,
                tool,
                self.folder / "calibration.npz",
                "-o",
                self.folder / "own.onnx",
            )
            kept.write_text(str(self.simulated(tool, shlex.join(map(str, words)))))
        return float(kept.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds models/, imagenet/ and cifar10/, as docs/results.md describes")
    parser.add_argument("models", nargs="+", help="names in models/, or files from examples/resnet18/export.py")
    parser.add_argument("--targets", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--samples", type=int, default=64, help="to evaluate on")
    parser.add_argument("--no-peer", action="store_true", help="leave the vendors' quantizers out")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy/toolchains"))
    args = parser.parse_args()

    print_heading("Model", "Target", "INT8 share", "Predicted, dB", "Vendor's tool", "Its own quantizer")
    status = 0
    for name in args.models:
        if name in TASKS:
            task = TASKS[name](args.data)
            model, calibration, evaluation = (
                args.data / "models" / name / "model.onnx",
                task.calibration,
                task.evaluation,
            )
        else:
            model = Path(name)
            calibration, evaluation = (
                [{imagenet.INPUT: imagenet.load_image(path)} for path in photographs(args.data, split, count)]
                for split, count in (("calib", CALIBRATION_SAMPLES), ("val", args.samples))
            )
        folder = args.work / Path(name).stem
        trial = Trial(model.resolve(), calibration[:CALIBRATION_SAMPLES], evaluation[: args.samples], folder.resolve())
        for target in args.targets:
            try:
                share, predicted, actual = trial.with_octile(target)
            except RuntimeError as error:
                print(error, file=sys.stderr)
                status = 1
                continue
            has_peer = TOOLS[target] in ("rknn", "qnn") and not args.no_peer
            own = f"{trial.with_own_quantizer(TOOLS[target]):.1f}" if has_peer else ""
            print_row(folder.name, f"`{target}`", f"{share:.0%}", f"{predicted:.1f}", f"{actual:.1f}", own)
    return status


if __name__ == "__main__":
    sys.exit(main())
