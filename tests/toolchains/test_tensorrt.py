"""The writer and lint, held to TensorRT-RTX's own parser and builder."""

import re
import shlex
from pathlib import Path

import onnx
import pytest

COMPLAINT = re.compile(r"^.*\[[WE]\].*(quantiz|int8|scale|zero.?point).*$", re.IGNORECASE | re.MULTILINE)


def errors_in(octile, model):
    findings = octile("lint", model, "--target", "tensorrt")["findings"]
    return sorted({finding["rule"] for finding in findings if finding["severity"] == "error"})


def building(script, model):
    """With 1 for each dynamic size."""
    words = ["python", str(script), str(model), "--output=engine.trt"]
    for value in onnx.load(model).graph.input:
        if sizes := [str(size.dim_value or 1) for size in value.type.tensor_type.shape.dim]:
            words.append(f"--shape={value.name}:{'x'.join(sizes)}")
    return shlex.join(words)


@pytest.fixture
def script(quantize, fashion):
    quantize(fashion / "model.onnx", fashion / "calibration.npz", "tensorrt:rtx", "q.onnx", "--samples", 16)
    return "q.to_rtx.py"


def test_the_printed_command_builds_an_engine(tool, quantize, fashion):
    vendor = tool("rtx")
    result = quantize(fashion / "compact.onnx", fashion / "calibration.npz", "tensorrt:rtx", "q.onnx", "--samples", 32)
    assert not COMPLAINT.search(vendor.run(result["next_steps"][-1]))
    assert Path("q.trt").stat().st_size > 1000


def test_it_builds_fp8(tool, quantize, fashion):
    vendor = tool("rtx")
    data = fashion / "calibration.npz"
    result = quantize(fashion / "model.onnx", data, "tensorrt:rtx", "q.onnx", "--samples", 32, "--bits", "fp8")
    assert result["float8"]
    assert not COMPLAINT.search(vendor.run(result["next_steps"][-1]))
    assert Path("q.trt").stat().st_size > 1000


def test_it_builds_what_octile_writes_for_random_networks(tool, quantize, random_graphs, script):
    vendor = tool("rtx")
    models = random_graphs(200)
    for model in models:
        quantize(model, model.with_suffix(".npz"), "tensorrt", model.name, "--effort", "fast")
    outcomes = vendor.sweep([building(script, model.name) for model in models])
    faults = [
        f"{model.name}: {log[:400]}"
        for model, (succeeded, log) in zip(models, outcomes, strict=True)
        if not succeeded or COMPLAINT.search(log)
    ]
    assert not faults, "\n".join(faults)


def test_what_lint_passes_builds_and_so_does_what_it_has_fixed(tool, octile, random_graphs, script):
    vendor = tool("rtx")
    passed = []
    for model in random_graphs(60):
        other = model.with_name(model.name.replace("float", "quantized"))
        if not errors_in(octile, other):
            passed.append(other)
            continue
        octile("lint", other, "--target", "tensorrt", "--fix", "--data", model.with_suffix(".npz"), "-o", other.name)
        passed.append(Path(other.name))
    outcomes = vendor.sweep([building(script, model) for model in passed])
    faults = [f"{model.name}: {log[:400]}" for model, (ok, log) in zip(passed, outcomes, strict=True) if not ok]
    assert not faults, "\n".join(faults)
