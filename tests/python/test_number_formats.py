"""Layers with a grid for each token or 16-bit activations, and FP8."""

import json
from pathlib import Path

import numpy as np
import octile
import onnx
import pytest
from onnx import TensorProto
from tiny_models import Builder

CPU = {"device": "cpu", "threads": 1}
WIDTH = 96


def samples(count, seed):
    return np.random.default_rng(seed).normal(size=(count, 8, WIDTH)).astype(np.float32)


def spiky(count, seed):
    """One row in some samples is far larger than the others, which no scale for a channel can undo."""
    x = samples(count, seed)
    x[::4, 0] *= 50
    return x


@pytest.fixture
def network():
    builder = Builder()
    hidden = builder.add("LayerNormalization", builder.linear("x", WIDTH, WIDTH), np.ones(WIDTH))
    for _ in range(2):
        hidden = builder.add("Tanh", builder.linear(hidden, WIDTH, WIDTH))
    builder.linear(hidden, WIDTH, 8, outputs=["y"])
    return builder.save("float.onnx", {"x": ["n", 8, WIDTH]}, {"y": ["n", 8, 8]})


@pytest.fixture
def measure(network, reference, sqnr_db):
    """The SQNR of a file in ONNX Runtime, which Octile's engine must agree with."""

    def run(file, x, same_db):
        onnx.checker.check_model(file, full_check=True)
        defined = reference(file, {"x": x})["y"]
        assert sqnr_db(octile.Engine(file, strict=True, **CPU).run({"x": x})["y"], defined) > same_db
        return sqnr_db(defined, reference(network, {"x": x})["y"])

    return run


def types_in(file):
    return {each.data_type for each in onnx.load(file).graph.initializer}


def operators_in(file):
    return {node.op_type for node in onnx.load(file).graph.node}


def precisions_in(file):
    return [layer["precision"] for layer in octile.inspect(file, **CPU)["layers"] if layer["multiply_adds"]]


def per_token_layers(plan):
    return [layer["name"] for layer in json.loads(Path(plan).read_text())["layers"] if layer.get("per_token")]


@pytest.mark.parametrize(("channels", "precision"), [(512, "int8"), (128, "int16")])
def test_only_a_wide_product_gets_grids_for_tokens_that_differ(reference, sqnr_db, channels, precision):
    builder = Builder()
    hidden = builder.add("LayerNormalization", builder.linear("x", WIDTH, channels), np.ones(channels))
    builder.linear(hidden, channels, WIDTH, outputs=["y"])
    model = builder.save("two.onnx", {"x": ["n", 8, WIDTH]}, {"y": ["n", 8, WIDTH]})
    octile.quantize(model, spiky(128, 1), "q.onnx", **CPU)
    assert precisions_in("q.onnx") == [precision, "int8"]
    assert per_token_layers("q.plan.json") == (["MatMul0"] if precision == "int8" else [])
    feed = {"x": spiky(32, 2)}
    assert sqnr_db(reference("q.onnx", feed)["y"], reference(model, feed)["y"]) > 28
    assert not octile.lint("q.onnx", target="octile")["findings"]


def test_the_error_of_a_layer_includes_its_grids_for_each_token(network):
    octile.quantize(network, samples(64, 1), "q.onnx", override=["*=per-token"], **CPU)
    octile.quantize(network, output="again.onnx", plan="q.plan.json", **CPU)
    assert Path("again.onnx").read_bytes() == Path("q.onnx").read_bytes()
    layers = octile.analyze(network, "q.onnx", data=samples(8, 2), **CPU)["layers"]
    first = next(layer for layer in layers if layer["name"] == "MatMul0")
    assert first["own_sqnr_db"] == pytest.approx(first["total_sqnr_db"], abs=0.1)
    assert first["own_sqnr_db"] < first["weights_sqnr_db"] - 1


def test_tokens_keep_one_grid_where_that_is_good_enough(network):
    octile.quantize(network, samples(64, 1), "q.onnx", **CPU)
    assert not per_token_layers("q.plan.json")


def test_grids_for_each_token_suit_values_that_calibration_never_saw(network, measure):
    octile.quantize(network, samples(64, 1), "q.onnx", override=["*=per-token"], **CPU)
    assert len(per_token_layers("q.plan.json")) == 4
    x = 1000 * spiky(32, 2)
    x[1] = 0
    assert measure("q.onnx", x, 45) > 30


def test_other_targets_refuse_grids_for_each_token(network):
    with pytest.raises(octile.InputError, match="no grids for each token"):
        octile.quantize(network, samples(8, 1), "q.onnx", override=["*=per-token"], target="tensorrt", **CPU)


def test_a_convolution_that_int8_harms_gets_16_bits_and_keeps_small_weights(reference, sqnr_db):
    builder = Builder()
    weights = np.random.default_rng(0).normal(size=(WIDTH, WIDTH, 1))
    planes = builder.add("Conv", builder.add("Transpose", "x", perm=[0, 2, 1]), weights)
    hidden = builder.add("LayerNormalization", builder.add("Transpose", planes, perm=[0, 2, 1]), np.ones(WIDTH))
    builder.linear(hidden, WIDTH, 2 * WIDTH, outputs=["y"])
    model = builder.save("conv.onnx", {"x": ["n", 8, WIDTH]}, {"y": ["n", 8, 2 * WIDTH]})
    result = octile.quantize(model, spiky(128, 1), "q.onnx", **CPU)
    assert len(result["wide_layers"]) == 1 and not result["float_layers"]
    assert precisions_in("q.onnx") == ["int16", "int8"]
    assert result["quantized_bytes"] < 0.35 * result["float_bytes"]
    feed = {"x": spiky(32, 2)}
    assert sqnr_db(reference("q.onnx", feed)["y"], reference(model, feed)["y"]) > 28
    assert not octile.lint("q.onnx", target="octile")["findings"]


def test_another_target_gets_neither_16_bit_pairs_nor_grids_for_each_token_from_a_repair(network):
    octile.quantize(network, spiky(128, 1), "q.onnx", override=["MatMul0=int16", "MatMul2=per-token"], **CPU)
    octile.lint("q.onnx", target="tensorrt", fix=True, output="fixed.onnx", data=spiky(32, 1))
    assert TensorProto.INT16 in types_in("q.onnx") - types_in("fixed.onnx")
    assert "ReduceMax" in operators_in("q.onnx") - operators_in("fixed.onnx")


def test_a_whole_model_with_16_bits_has_only_the_error_of_its_weights(network, measure):
    result = octile.quantize(network, samples(64, 1), "wide.onnx", bits="w8a16", **CPU)
    octile.quantize(network, samples(64, 1), "narrow.onnx", **CPU)
    assert result["passed"] and len(result["wide_layers"]) == 4
    assert precisions_in("wide.onnx") == ["int16"] * 4
    assert measure("wide.onnx", samples(32, 2), 65) > measure("narrow.onnx", samples(32, 2), 45) + 2


def test_rules_choose_among_the_three_precisions(network):
    rules = ["MatMul0=int16", "MatMul2=float"]
    octile.quantize(network, samples(64, 1), "q.onnx", override=rules, **CPU)
    assert precisions_in("q.onnx") == ["int16", "fp32", "int8", "int8"]


@pytest.mark.parametrize("target", ["octile", "tensorrt"])
def test_fp8_is_standard_onnx(network, measure, target):
    result = octile.quantize(network, samples(64, 1), "q.onnx", bits="fp8", target=target, **CPU)
    assert result["passed"] and result["float8"] and result["int8_mac_share"] == 1
    assert TensorProto.FLOAT8E4M3FN in types_in("q.onnx")
    assert not {TensorProto.INT8, TensorProto.UINT8} & types_in("q.onnx")
    assert measure("q.onnx", samples(32, 2), 30) > 20
    assert all(finding["severity"] != "error" for finding in octile.lint("q.onnx", target=target)["findings"])


def test_fp8_does_not_mind_spikes(network, measure):
    octile.quantize(network, spiky(64, 1), "q.onnx", bits="fp8", **CPU)
    assert measure("q.onnx", spiky(32, 2), 30) > 18


@pytest.mark.parametrize("bits", [8, "w8a16", "fp8"])
def test_the_plan_gives_the_same_file(network, bits):
    octile.quantize(network, spiky(64, 1), "q.onnx", bits=bits, **CPU)
    octile.quantize(network, output="again.onnx", plan="q.plan.json", **CPU)
    assert Path("again.onnx").read_bytes() == Path("q.onnx").read_bytes()


def test_an_input_scale_beside_a_quantized_input_is_refused(network):
    octile.quantize(network, samples(64, 1), "q.onnx", **CPU)
    plan = json.loads(Path("q.plan.json").read_text())
    plan["layers"][0]["input_scale"] = 0.001
    Path("q.plan.json").write_text(json.dumps(plan))
    with pytest.raises(octile.Error, match=r"MatMul0.*input_scale"):
        octile.quantize(network, output="again.onnx", plan="q.plan.json", **CPU)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "ort"}, "'ort' has no FP8"),
        ({"target": "tensorrt:8.6"}, "has no FP8"),
        ({"rounding": "adaround"}, "rounding of FP8"),
    ],
)
def test_what_fp8_cannot_do_is_refused(network, options, message):
    with pytest.raises(octile.Error, match=message):
        octile.quantize(network, samples(32, 1), "q.onnx", bits="fp8", **options, **CPU)
