"""The commands that a summary ends with, in the vendors' own compilers and simulators."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

TOOLS = {"rknn": "rknn", "rv": "rknn", "qnn": "qnn", "snpe": "aimet"}


def simulating(step, samples, results):
    return shlex.join([*shlex.split(step, comments=True), "--simulate", str(samples), str(results)])


@pytest.mark.parametrize(
    ("target", "model", "flags"),
    [
        ("rknn", "compact.onnx", ()),
        ("rv", "model.onnx", ("--keep-float", "op:Gemm")),
        ("qnn", "compact.onnx", ("--override", "op:Gemm=int16")),
        ("qnn", "model.onnx", ("--bits", "w8a16", "--effort", "fast")),
        ("snpe", "model.onnx", ("--keep-float", "op:Gemm")),
    ],
)
def test_the_simulator_gives_what_octile_predicts(tool, quantize, fashion, exact, worst_sqnr, target, model, flags):
    vendor = tool(TOOLS[target])
    Path("a folder's").mkdir()
    output = "a folder's/-q.onnx"
    result = quantize(fashion / model, fashion / "calibration.npz", target, output, "--samples", 64, *flags)
    step = result["next_steps"][-1]
    vendor.run(step)
    assert Path(shlex.split(step, comments=True)[-1].removeprefix("--output=")).stat().st_size > 1000
    vendor.run(simulating(step, "test.npz", "results.npz"))
    expected = exact(fashion / model, "test.npz")
    predicted = worst_sqnr(expected, exact(output, "test.npz"))
    assert predicted > 25
    assert abs(worst_sqnr(expected, np.load("results.npz")) - predicted) < 2


@pytest.mark.parametrize("target", TOOLS)
def test_so_it_does_for_random_networks(tool, quantize, random_graphs, exact, worst_sqnr, target):
    """Those count for nothing that the tool already gets wrong in float."""
    vendor = tool(TOOLS[target])
    models, lines = [], []
    for model in random_graphs(40):
        result = quantize(model, model.with_suffix(".npz"), target, model.name, "--effort", "fast")
        if result["int8_layers"]:
            models.append(model)
            lines.append(simulating(result["next_steps"][-1], model.with_suffix(".test.npz"), f"{model.stem}.npz"))

    def shortfall(model, succeeded, log):
        if not succeeded:
            return log[-300:]
        expected = exact(model, model.with_suffix(".test.npz"))
        predicted = worst_sqnr(expected, exact(model.name, model.with_suffix(".test.npz")))
        actual = worst_sqnr(expected, np.load(f"{model.stem}.npz"))
        return f"{actual:.1f} dB, for {predicted:.1f}" if actual < min(predicted, 45) - 3 else ""

    faults = {}
    for model, line, outcome in zip(models, lines, vendor.sweep(lines), strict=True):
        if fault := shortfall(model, *outcome):
            words = [word for word in shlex.split(line) if not word.startswith(("--ranges", "--samples"))]
            quantize(model, model.with_suffix(".npz"), "snpe", f"plain-{model.name}", "--effort", "fast")
            faults[model] = (fault, shlex.join([*words[:2], f"plain-{model.stem}.float.onnx", *words[3:]]))
    if faults and target != "snpe":
        in_float = vendor.sweep([line for _, line in faults.values()], "float")
        faults = {
            m: fault for (m, fault), done in zip(faults.items(), in_float, strict=True) if not shortfall(m, *done)
        }
    report = "\n".join(f"{model.name}: {fault}" for model, (fault, _) in faults.items())
    # The tools refuse a few odd layers in INT8 alone, and say so. A wrong result is never tolerated.
    assert models and len(faults) <= len(models) // 20 and "dB, for" not in report, report


def test_aimet_also_translates_the_encodings_directly(tool, quantize, fashion, exact, worst_sqnr):
    vendor = tool("aimet")
    quantize(fashion / "compact.onnx", fashion / "calibration.npz", "snpe", "q.onnx", "--samples", 64)
    code = "onnx.save(quantsim.encodings_to_onnx_qdq('q.float.onnx', 'q.snpe_encodings.json'), 'direct.onnx')"
    vendor.run(f'python -c "import onnx; from aimet_onnx import quantsim; {code}"')
    expected, predicted = exact(fashion / "compact.onnx", "test.npz"), exact("q.onnx", "test.npz")
    assert worst_sqnr(predicted, exact("direct.onnx", "test.npz")) > worst_sqnr(expected, predicted) + 10


def test_every_name_in_rockchips_ranges_is_a_tensor_of_the_float_model(quantize, fashion):
    quantize(fashion / "model.onnx", fashion / "calibration.npz", "rv", "q.onnx", "--samples", 32, "--effort", "fast")
    graph = onnx.load("q.float.onnx").graph
    ranges = json.loads(Path("q.rk_quantized_param.json").read_text())
    tensors = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    assert ranges["quantize_parameters"].keys() | ranges["custom_quantize_layers"].keys() == tensors


def test_model_optimizer_takes_the_cache(tool, quantize, fashion, exact, worst_sqnr):
    vendor = tool("modelopt")
    result = quantize(fashion / "model.onnx", fashion / "calibration.npz", "trt", "q.onnx", "--samples", 64)
    vendor.run(result["next_steps"][-1])
    expected = exact(fashion / "model.onnx", "test.npz")
    predicted, actual = (worst_sqnr(expected, exact(file, "test.npz")) for file in ("q.onnx", "q.modelopt.onnx"))
    assert abs(predicted - actual) < 2


def test_openvino_converts_its_file(tool, quantize, fashion):
    vendor = tool("openvino")
    result = quantize(fashion / "model.onnx", fashion / "calibration.npz", "openvino", "q.onnx", "--samples", 32)
    vendor.run(result["next_steps"][-1], CI="true")  # Its telemetry is off in CI.
    assert "FakeQuantize" in Path("q.xml").read_text()
