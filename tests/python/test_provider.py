"""The execution provider, in whichever ONNX Runtime this Python has."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import octile
import octile.ort
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

NODE_CASES = Path(__file__).resolve().parents[2] / ".env/onnx-node-cases"


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request, quantized):
    try:
        octile.Engine(quantized, device=request.param)
    except octile.MachineError as error:
        pytest.skip(str(error))
    return request.param


def with_threads(count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count
    return options


def int8_conv(source, result, seed):
    weights = np.random.default_rng(seed).integers(-60, 60, (8, 8, 3, 3), np.int8)
    nodes = [
        helper.make_node("QuantizeLinear", [source, "step", "zero"], [f"{result}_q"]),
        helper.make_node("DequantizeLinear", [f"{result}_q", "step", "zero"], [f"{result}_x"]),
        helper.make_node("DequantizeLinear", [f"{result}_levels", "fine_step", "zero"], [f"{result}_w"]),
        helper.make_node("Conv", [f"{result}_x", f"{result}_w"], [result], f"conv_{result}", pads=[1] * 4),
    ]
    return nodes, {f"{result}_levels": weights}


def saved(nodes, constants, inputs=(), domains=()):
    constants = {"step": np.float32(1 / 32), "fine_step": np.float32(1 / 256), "zero": np.int8(0), **constants}
    image = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 8, "h", "w"])
    graph = helper.make_graph(
        nodes,
        "network",
        [image, *inputs],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(domain, 1) for domain in domains)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "network.onnx")
    return "network.onnx"


def around(middle, **more):
    """Two INT8 convolutions, with nodes from "a" to "b" between them."""
    (first, first_weights), (second, second_weights) = int8_conv("x", "a", 1), int8_conv("b", "y", 2)
    return saved([*first, *middle, *second], first_weights | second_weights, **more)


@pytest.fixture
def agrees(reference, sqnr_db):
    def check(session, file, **more):
        for shape in ((1, 8, 6, 6), (3, 8, 9, 4), (2, 8, 5, 12)):
            feed = {"x": np.random.default_rng(3).uniform(-2, 2, shape).astype(np.float32), **more}
            assert sqnr_db(session.run(None, feed)[0], reference(file, feed)["y"]) > 45

    return check


def verdicts(file, device):
    return {verdict["name"]: verdict for verdict in octile.ort.explain(file, device=device)}


def test_a_real_session_gives_the_engines_results_at_changing_batches(quantized, images, device):
    options = with_threads(1)
    engine = octile.Engine(quantized, device=device)
    assert octile.ort.explain(quantized, options, device)
    for model in (quantized, quantized.read_bytes()):  # The options can be used again.
        session = octile.ort.InferenceSession(model, options, device=device)
        assert type(session) is onnxruntime.InferenceSession
        assert session.get_providers()[0] == octile.ort.get_ep_name(device)
        for count in (1, 7, 48, 1):
            (expected,) = engine.run({"image": images[:count]}).values()
            np.testing.assert_allclose(session.run(None, {"image": images[:count]})[0], expected, rtol=1e-5, atol=1e-5)
    assert all(verdict["taken"] for verdict in verdicts(quantized, device).values())


def test_a_float_model_stays_with_the_host_on_the_cpu(model, images):
    assert {(each["taken"], "INT8" in each["reason"]) for each in verdicts(model, "cpu").values()} == {(False, True)}
    ours, stock = octile.ort.InferenceSession(model, device="cpu"), onnxruntime.InferenceSession(model)
    np.testing.assert_array_equal(ours.run(None, {"image": images}), stock.run(None, {"image": images}))


def test_a_node_without_a_kernel_is_left_between_two_groups(device, agrees):
    file = around([helper.make_node("Atan", ["a"], ["b"], "atan")])
    found = verdicts(file, device)
    assert found["conv_a"]["taken"] and found["conv_y"]["taken"]
    assert not found["atan"]["taken"] and "no kernel for Atan" in found["atan"]["reason"]
    agrees(octile.ort.InferenceSession(file, device=device), file)


def test_it_is_enclosed_if_cutting_it_out_would_lose_the_sizes(device, agrees):
    middle = [
        helper.make_node("Shape", ["a"], ["sizes"]),
        helper.make_node("Flatten", ["a"], ["flat"]),
        helper.make_node("Atan", ["flat"], ["bent"], "atan"),
        helper.make_node("Reshape", ["bent", "sizes"], ["b"]),
    ]
    file = around(middle)
    found = verdicts(file, device)
    assert found["atan"]["taken"] and "no kernel for Atan" in found["atan"]["reason"]
    agrees(octile.ort.InferenceSession(file, device=device), file)


def test_the_branches_of_an_if_are_offered_too(device, agrees):
    branches, weights = {}, {}
    for seed, name in enumerate(("then", "else")):
        nodes, own = int8_conv("x", name, seed)
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        branches[f"{name}_branch"] = helper.make_graph(nodes, name, [], [output])
        weights |= own
    switch = helper.make_tensor_value_info("switch", TensorProto.BOOL, [])
    file = saved([helper.make_node("If", ["switch"], ["y"], "if", **branches)], weights, [switch])
    found = verdicts(file, device)
    assert found["conv_then"]["taken"] and found["conv_else"]["taken"] and not found["if"]["taken"]
    for value in (True, False):
        agrees(octile.ort.InferenceSession(file, device=device), file, switch=np.array(value))


@pytest.mark.parametrize("follows_shapes", [True, False])
def test_an_if_between_layers_is_taken_if_it_follows_from_shapes(device, agrees, follows_shapes):
    def branch(op, constant):
        output = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        own = [numpy_helper.from_array(np.float32(2), "two")] if constant == "two" else []
        return helper.make_graph([helper.make_node(op, ["a", constant], [op])], op, [], [output], own)

    middle = [
        helper.make_node("Size", ["a"], ["value"])
        if follows_shapes
        else helper.make_node("ReduceMax", ["a"], ["value"], keepdims=0),
        helper.make_node(
            "Constant", [], ["limit"], value=numpy_helper.from_array(np.int64(300) if follows_shapes else np.float32(3))
        ),
        helper.make_node("Greater", ["value", "limit"], ["choice"]),
        helper.make_node(
            "If", ["choice"], ["b"], "if", then_branch=branch("Div", "two"), else_branch=branch("Sub", "step")
        ),
    ]
    file = around(middle)
    assert verdicts(file, device)["if"]["taken"] == follows_shapes
    agrees(octile.ort.InferenceSession(file, device=device), file)


def test_failures_are_statuses_and_the_session_goes_on(device):
    nodes, weights = int8_conv("rows", "y", 1)
    table = np.random.default_rng(0).random((5, 8, 4, 4), np.float32)
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["k"])
    file = saved([helper.make_node("Gather", ["table", "ids"], ["rows"]), *nodes], weights | {"table": table}, [ids])
    session = octile.ort.InferenceSession(file, device=device)
    unused = np.zeros((1, 8, 1, 1), np.float32)
    with pytest.raises((InvalidArgument, Fail, RuntimeError), match="out of range"):
        session.run(None, {"x": unused, "ids": np.array([1, 5])})
    assert session.run(None, {"x": unused, "ids": np.array([1, 4])})[0].shape == (2, 8, 4, 4)
    assert session.run(None, {"x": unused, "ids": np.zeros(0, np.int64)})[0].shape == (0, 8, 4, 4)
    with pytest.raises(Exception, match="thread='2'"):
        octile.ort.InferenceSession(file, device=device, thread=2)
    with pytest.raises(octile.InputError, match="Unknown device"):
        octile.ort.InferenceSession(file, device="gpu")


def test_bound_buffers_are_read_and_written_in_place(quantized, images, device):
    session = octile.ort.InferenceSession(quantized, device=device)
    (expected,) = session.run(None, {"image": images})
    place = ("cpu",) if device == "cpu" else ("gpu", 0, 0x10DE)
    source = onnxruntime.OrtValue.ortvalue_from_numpy(images, *place)
    result = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(expected), *place)
    binding = session.io_binding()
    binding.bind_ortvalue_input("image", source)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, result)
    session.run_with_iobinding(binding)
    assert (result.device_name() == "cpu") == (device == "cpu")
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], expected)


def test_eight_threads_on_one_session_agree(quantized, images, device):
    session = octile.ort.InferenceSession(quantized, with_threads(2), device=device)
    counts = [1 + number % 9 for number in range(200)]
    alone = {count: session.run(None, {"image": images[:count]})[0] for count in set(counts)}
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda count: session.run(None, {"image": images[:count]})[0], counts))
    for count, result in zip(counts, results, strict=True):
        np.testing.assert_allclose(result, alone[count], rtol=1e-5, atol=1e-5)


def threads_now():
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.mark.parametrize("count", [1, 2])
def test_by_the_convention_alone_it_follows_the_sessions_threads(quantized, images, count):
    if len(os.sched_getaffinity(0)) < count:
        pytest.skip("there is only one core")
    octile.ort.InferenceSession(quantized, device="cpu")  # Registers the library.
    gc.collect()
    options = with_threads(count)
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == octile.ort.get_ep_name()]
    options.add_provider_for_devices(devices, {})
    before = threads_now()
    session = onnxruntime.InferenceSession(quantized, options)
    opened = threads_now()
    session.run(None, {"image": images})
    assert threads_now() - opened == count - 1
    del session
    assert threads_now() == before


def test_it_loads_no_second_runtime_and_can_be_unloaded_and_loaded_again(quantized):
    script = """
import sys, numpy, onnxruntime, octile.ort
for turn in range(2):
    session = octile.ort.InferenceSession(sys.argv[1], device="cpu")
    session.run(None, {"image": numpy.zeros((1, 1, 28, 28), "float32")})
    del session
    onnxruntime.unregister_execution_provider_library(octile.ort.get_ep_name())
assert "liboctile-onnxruntime" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script, quantized], check=True)


def test_enable_reaches_the_sessions_of_other_code_and_record_their_inputs(model, quantized, images):
    from onnxruntime import InferenceSession

    octile.ort.enable("cpu")
    try:
        assert InferenceSession(quantized, providers=["CPUExecutionProvider"]).get_providers()[0].startswith("Octile")
        saving = onnxruntime.SessionOptions()
        saving.optimized_model_filepath = "optimized.onnx"
        assert InferenceSession(quantized, saving).get_providers() == ["CPUExecutionProvider"]
    finally:
        octile.ort.disable()
    assert InferenceSession(quantized).get_providers() == ["CPUExecutionProvider"]

    session = InferenceSession(model)
    with octile.ort.record("samples") as folders:
        for start in range(0, 48, 2):
            session.run(None, {"image": images[start : start + 2]})
    session.run(None, {"image": images})
    assert octile.quantize(model, folders[str(model)], "q.onnx", effort="fast", device="cpu")["samples"] == 24


def tensors_in(folder, role):
    files = sorted(folder.glob(f"{role}_*.pb"), key=lambda file: int(file.stem.rpartition("_")[2]))
    return [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


def test_every_node_case_that_the_host_runs_gives_the_same_with_the_provider(device):
    if not NODE_CASES.is_dir():
        pytest.skip("'make test' writes ONNX's node cases")
    onnxruntime.set_default_logger_severity(4)
    compared = taken = 0
    for file in sorted(NODE_CASES.glob("*/model.onnx")):
        graph = onnx.load(file).graph
        is_random = any(word in file.parent.name for word in ("bernoulli", "training_dropout"))
        if is_random or not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            continue
        names = [value.name for value in graph.input]
        feed = dict(zip(names, tensors_in(file.parent / "test_data_set_0", "input"), strict=False))
        try:
            expected = onnxruntime.InferenceSession(file, with_threads(1)).run(None, feed)
        except Exception:  # It lacks that opset, operator or type.
            continue
        actual = octile.ort.InferenceSession(file, with_threads(1), device, report="report.json").run(None, feed)
        is_taken = "true" in Path("report.json").read_text()
        # Where the host is wrong, the engine is still held to ONNX's own answer.
        answers = tensors_in(file.parent / "test_data_set_0", "output") if is_taken else expected
        for ours, answer in zip(actual, answers, strict=True):
            if is_taken:
                tolerance = 1 if ours.dtype.itemsize == 1 else 2e-3
                np.testing.assert_allclose(ours, answer, rtol=2e-3, atol=tolerance, err_msg=file.parent.name)
            else:
                np.testing.assert_array_equal(ours, answer, err_msg=file.parent.name)
        compared += 1
        taken += is_taken
    assert compared > 900 and (device == "cpu" or taken > 50)
