"""Running models in Octile and in ONNX Runtime, and comparing what comes out."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime

Array = npt.NDArray[Any]
Tensors = dict[str, Array]

OCTILE = Path(os.environ.get("OCTILE", Path(__file__).resolve().parents[2] / "build/bin/octile"))

onnxruntime.set_default_logger_severity(3)


def octile(*arguments: object, may_miss: bool = False, device: str = "cpu") -> dict[str, Any]:
    """Run an octile command and return its JSON. Raises RuntimeError with its messages if it fails.

    With `may_miss`, exit status 1 (it ran, but the result is not good enough) is no failure.
    """
    command = [str(part) for part in (OCTILE, *arguments, "--device", device, "--json")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode not in ((0, 1) if may_miss else (0,)):
        raise RuntimeError(f"{shlex.join(command)} ended with status {result.returncode}:\n{result.stderr}")
    return json.loads(result.stdout or "{}")


def run_onnxruntime(
    model: Path, feeds: Iterable[Tensors], states: Mapping[str, str] | None = None, *, exact: bool = False
) -> list[Tensors]:
    """Each feed's outputs. `states` maps outputs to the next feed's inputs.

    `exact` turns off the integer kernels, which saturate on x86 CPUs without VNNI, and leaves the ONNX definition.
    """
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", str(int(exact)))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    results: list[Tensors] = []
    carried: Tensors = {}
    for feed in feeds:
        results.append(dict(zip(names, session.run(None, feed | carried), strict=True)))
        carried = {state: results[-1][output] for output, state in (states or {}).items()}
    return results


def joined(results: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def sqnr_db(reference: Array, actual: Array) -> float:
    signal = reference.astype(np.float64).ravel()
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.square(signal).sum() / np.square(signal - actual.ravel()).sum()))


def top1(scores: Array, labels: Array) -> float:
    return float((scores.argmax(-1) == labels).mean())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
