"""The report and `inspect` claim only what was measured, and suggest only what works."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import octile
import onnx
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::octile.ResultWarning")

# The rows of the cache and the mask must add up, so no guess of their sizes runs.
DECODER = """
<ir_version: 8, opset_import: ["": 17]>
decoder (float[batch, new, 32] x, float[batch, past, 32] cache, int64[batch, all] mask) => (float[batch, all, 32] y) {
    axes = Constant <value = int64[1] {2}> ()
    projected = MatMul(x, first)
    joined = Concat <axis = 1> (cache, projected)
    valid = Cast <to = 1> (mask)
    column = Unsqueeze(valid, axes)
    masked = Mul(joined, column)
    y = MatMul(masked, second)
}"""


def report(file="q.report.html"):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path(file).read_text())[1])


def speed(page):
    return next(figure for figure in page["figures"] if figure["title"] == "Speed")


def commands(page):
    return [step["command"] for step in page["steps"] if step["command"]]


def shell(line):
    function = f'octile() {{ {shlex.quote(sys.executable)} -m octile "$@"; }}; '
    return subprocess.run(["sh", "-c", function + line], capture_output=True, text=True, check=False)


@pytest.fixture
def decoder():
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(DECODER)
    for name in ("first", "second"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=(32, 32)).astype("f"), name))
    onnx.save(model, "my decoder.onnx")
    Path("my samples").mkdir()
    for past in range(1, 49):
        x, cache = (random.normal(size=(1, rows, 32)).astype("f") for rows in (3, past))
        np.savez(f"my samples/{past}.npz", x=x, cache=cache, mask=np.int64([[0] + [1] * (past + 2)]))
    return "octile quantize 'my decoder.onnx' --data 'my samples' --pad-mask mask --device cpu --override '*=int8'"


@pytest.mark.parametrize("flags", ["--effort fast --bits 6", "--bits 6", "--bits 6 --max-drop 9 --metric sqnr"])
def test_every_suggestion_works_for_a_masked_decoder(decoder, flags):
    job = f"{decoder} {flags} -o ./-q.onnx"
    assert shell(job).returncode == 0
    suggested = commands(report("-q.report.html"))
    assert {"eval", "bench"} <= {command.split()[1] for command in suggested}
    for command in suggested:
        done = shell(command if command.startswith("octile") else f"{job} {command}")
        assert done.returncode == 0 or "budget was missed" in done.stderr, (command, done.stderr)
        assert "assuming" not in done.stderr
        assert ("--pad-mask mask" in command) == (command.split()[1] in ("eval", "analyze"))


def test_packed_weights_are_reported_with_their_bits_and_errors(decoder):
    job = decoder.replace(" --override '*=int8'", " --bits w4 -o q.onnx")
    assert shell(job).returncode == 0
    page = report()
    products = {row["kind"]: row for row in page["rows"] if "MatMul" in row["ops"]}
    assert products.keys() == {"int4", "int8"}  # The layer that makes the output has 8 bits.
    assert products["int4"]["own"] < products["int8"]["own"] - 15
    assert products["int4"]["remedy"] in commands(page)
    for command in commands(page):
        done = shell(command if command.startswith("octile") else f"{job} {command}")
        assert done.returncode == 0, (command, done.stderr)
    assert "int4" not in {row["kind"] for row in report()["rows"]}


def test_a_job_with_a_plan_suggests_no_flags_that_a_plan_forbids(model, images):
    np.save("data.npy", images)
    octile.quantize(model, "data.npy", "first.onnx", bits=6, effort="fast")
    octile.quantize(model, "data.npy", "q.onnx", plan="first.plan.json")
    assert all(command.startswith("octile") for command in commands(report()))
    assert not any(row.get("remedy") for row in report()["rows"])
    octile.quantize(model, None, "q.onnx", plan="first.plan.json")
    assert commands(report()) == ["octile bench q.onnx"]
    assert speed(report())["value"] == "Not timed"


def test_no_command_names_samples_that_were_in_memory(model, images):
    octile.quantize(model, images, "q.onnx", effort="fast")
    assert not any("--data" in command for command in commands(report()))


def test_new_shapes_count_in_the_speed(decoder):
    assert shell(f"{decoder} --effort fast -o q.onnx").returncode == 0
    assert "new shapes" in speed(report())["detail"]


@pytest.mark.parametrize(
    ("target", "runtime"),
    [("octile", "Octile"), ("ort", "ONNX Runtime"), ("openvino", None), ("tensorrt", None), ("rv", None)],
)
def test_only_the_targets_own_runtime_is_timed(model, images, target, runtime):
    octile.quantize(model, images, "q.onnx", target=target, effort="fast", device="cpu")
    page = report()
    assert f"ms in {runtime} against" in speed(page)["detail"] if runtime else speed(page)["value"] == "Not timed"
    assert any("ms" in row for row in page["rows"]) == (target == "octile")


def test_the_trtexec_command_has_the_sizes_of_a_sample(decoder):
    done = shell(f"{decoder} --effort fast --target tensorrt -o q.v2")
    sizes = re.search(r"--shapes=x:1x3x32,cache:1x(\d+)x32,mask:1x(\d+) --saveEngine=q\.v2\.trt", done.stdout)
    assert int(sizes[2]) == int(sizes[1]) + 3


def test_a_repair_that_does_not_hold_is_not_claimed():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        two (float[batch, 32] x, float[batch, 32] other) => (float[batch, 32] y, float[batch, 32] z) {
            y = MatMul(x, blind)
            z = MatMul(other, plain)
        }""")
    random = np.random.default_rng(0)
    blind, plain = random.normal(size=(2, 32, 32)).astype("f")
    x, other = random.normal(size=(2, 64, 32)).astype("f")
    blind[0], x[:, 0] = 0, 1e4 * x[:, 0]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (blind, plain), ("blind", "plain")))
    data, options = {"x": x, "other": other}, {"effort": "fast", "calibrator": "minmax", "device": "cpu"}
    assert "repaired" in str(octile.quantize(model, data, "q.onnx", **options)["notes"])
    with pytest.raises(octile.QualityError, match="collapsed") as caught:
        octile.quantize(model, data, "q.onnx", eval_data={"x": x, "other": 500 * other}, **options)
    assert "repaired" not in str(caught.value.result)


def test_nodes_that_fall_back_together_have_one_time(model):
    result = octile.inspect(model, device="cpu", trace="trace.json")
    (fallback,) = result["fallbacks"]
    assert fallback["layers"] == len(result["layers"]) > 1
    assert all(layer["ms"] is None for layer in result["layers"])
    (event,) = json.loads(Path("trace.json").read_text())["traceEvents"][1:]
    assert event["dur"] == pytest.approx(1000 * fallback["ms"])
    table = shell(f"octile inspect {shlex.quote(str(model))} --device cpu").stdout.partition("\n\n")[0]
    assert len(re.findall(r" \d+\.\d{3} ", table)) == 1
