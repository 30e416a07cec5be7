"""Models in which only weights are quantized: making them, and running those that other tools make."""

import json
from pathlib import Path

import numpy as np
import octile
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from tiny_models import (
    ANGLES,
    CACHED_HEADS,
    DEPTH,
    HEADS,
    MICROSOFT,
    VOCABULARY,
    Builder,
    PlainLoop,
    log_softmax,
    random_tokens,
    write_decoder,
    write_translator,
)

CPU = {"device": "cpu", "threads": 1}
LEAST_DB = {"w8": 30, "w4": 12}  # Against the float model.
SAME_DB = 30  # Between two engines, which may each round the activations to 8 bits.
CHECKED = random_tokens(50, 9, 31, 64, seed=2)


def constants_of(file):
    return {each.name: onnx.numpy_helper.to_array(each).tobytes() for each in onnx.load(file).graph.initializer}


def run_in_octile(file, feed, strict=True):
    return octile.Engine(file, strict=strict, **CPU).run(feed)


@pytest.fixture(scope="module", params=["optimum", "genai"])
def decoder(request, tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module", params=["w8", "w4"])
def bits(request):
    return request.param


@pytest.fixture(scope="module")
def packed(decoder, bits, tmp_path_factory):
    """The file, in a folder of its own, and the result."""
    file = tmp_path_factory.mktemp(bits) / "packed.onnx"
    texts = random_tokens(*range(30, 90, 2))
    return file, octile.quantize(decoder.parent, texts, file, bits=bits, eval_data=CHECKED, **CPU)


def test_the_figures_of_a_decoder_are_those_that_onnx_runtime_gives(decoder, bits, packed):
    file, result = packed
    before, after = (
        [log_softmax(loop.logits(text)) for text in CHECKED] for loop in (PlainLoop(decoder), PlainLoop(file))
    )

    def perplexity(rows):
        chances = [own[np.arange(len(text) - 1), text[1:]] for own, text in zip(rows, CHECKED, strict=True)]
        return np.exp(-np.concatenate(chances).mean())

    (task,) = result["tasks"]
    assert result["passed"] and result["weights_only"]
    assert (task["kind"], task["count"]) == ("tokens", sum(map(len, CHECKED)))
    assert task["float_perplexity"] == pytest.approx(perplexity(before), rel=1e-4)
    assert task["perplexity"] == pytest.approx(perplexity(after), rel=0.01)
    before, after = np.concatenate(before), np.concatenate(after)
    assert task["agreement"] == pytest.approx(np.mean(before.argmax(1) == after.argmax(1)), abs=0.05)
    divergence = np.mean(np.sum(np.exp(before) * (before - after), axis=1))
    assert task["kl_divergence"] == pytest.approx(divergence, rel=0.1, abs=3e-4)
    assert 0 < task["kl_divergence"] < {"w8": 0.002, "w4": 0.1}[bits]
    assert all(words in task["summary"] for words in ("same top token", "KL divergence", "perplexity"))


def test_a_packed_decoder_is_smaller_and_runs_in_stock_onnx_runtime(decoder, bits, packed, sqnr_db):
    file, _ = packed
    assert file.stat().st_size < {"w8": 0.36, "w4": 0.25}[bits] * decoder.stat().st_size
    original, stock = PlainLoop(decoder), PlainLoop(file, optimize=True)
    assert stock.inputs == original.inputs
    text = CHECKED[0]
    assert sqnr_db(stock.logits(text), original.logits(text)) > LEAST_DB[bits]
    _, caches = stock.step(text[:-1])
    assert sqnr_db(stock.step(text[-1:], caches)[0], stock.logits(text)[-1:]) > SAME_DB


@pytest.mark.parametrize("cache_bits", [None, 8, 32])
def test_a_packed_decoder_generates_what_onnx_runtime_finds_best(packed, cache_bits):
    file, _ = packed
    loop = PlainLoop(file)
    generator = octile.Generator(file, cache_bits=cache_bits, strict=True, **CPU)
    for prompt, made in zip(CHECKED, generator.generate(CHECKED, max_new_tokens=24), strict=True):
        logits = loop.logits(prompt + made[:-1])[-24:]
        # Rounding may decide a near tie differently. The logits spread over about 8.
        assert np.max(logits.max(axis=1) - logits[np.arange(24), made]) < 0.15


def test_a_decoders_plan_gives_the_same_weights(decoder, packed):
    file, _ = packed
    with pytest.warns(octile.ResultWarning):
        octile.quantize(decoder.parent, None, "again.onnx", plan=file.with_suffix(".plan.json"), **CPU)
    assert constants_of("again.onnx") == constants_of(file)


@pytest.mark.filterwarnings("ignore::octile.ResultWarning")
@pytest.mark.parametrize("target", ["octile", "ort", "openvino"])
def test_an_encoder_and_its_decoder_are_scaled_apart(tmp_path, target, reference, sqnr_db):
    decoder = write_translator(tmp_path)
    octile.quantize(tmp_path, random_tokens(*[40] * 16), "q.onnx", bits="w4", target=target, **CPU)
    scaled = json.loads(Path("q.plan.json").read_text())["equalizations"]
    assert {entry.get("encoder", False) for entry in scaled} == {False, True}

    feed = {"input_ids": np.int64(CHECKED[:1])}
    states = reference(tmp_path / "encoder_model.onnx", feed)["last_hidden_state"]
    assert sqnr_db(reference("q.encoder.onnx", feed)["last_hidden_state"], states) > 18
    count = len(CHECKED[0])
    feed |= {"encoder_hidden_states": states, "attention_mask": np.ones((1, count), np.int64)}
    feed["position_ids"] = np.arange(count)[None]
    for name in PlainLoop(decoder).inputs:
        feed.setdefault(name, np.zeros((1, CACHED_HEADS, 0, DEPTH), np.float32))
    assert sqnr_db(reference("q.onnx", feed)["logits"], reference(decoder, feed)["logits"]) > LEAST_DB["w4"]

    octile.quantize(tmp_path, None, "again.onnx", plan="q.plan.json", **CPU)
    for part in ("onnx", "encoder.onnx"):
        assert constants_of(f"again.{part}") == constants_of(f"q.{part}")


def test_an_array_of_token_ids_equals_its_rows(decoder, bits):
    rows = random_tokens(*[48] * 24)
    of_array = octile.quantize(decoder, np.array(rows), "array.onnx", bits=bits, **CPU)
    of_rows = octile.quantize(decoder, rows, "rows.onnx", bits=bits, **CPU)
    assert (of_array["samples"], of_array["tasks"][0]["kind"]) == (24, "tokens")
    assert of_array["tasks"] == of_rows["tasks"]
    assert constants_of("array.onnx") == constants_of("rows.onnx")


@pytest.mark.parametrize("token", [VOCABULARY, -1])
def test_samples_of_another_vocabulary_are_refused(decoder, token):
    with pytest.raises(octile.InputError, match="tokenizer"):
        octile.quantize(decoder, [[*text, token] for text in CHECKED], "q.onnx", bits="w8", **CPU)
    assert not Path("q.onnx").exists()


@pytest.fixture
def perceptron(tmp_path):
    """Its second product has a ragged last block."""
    builder = Builder()
    x = "x"
    for rows, columns in [(256, 200), (200, 256)]:
        x = builder.add("Relu", builder.add("Add", builder.linear(x, rows, columns), np.full(columns, 0.1)))
    builder.linear(x, 256, 10, outputs=["y"])
    return builder.save(tmp_path / "float.onnx", {"x": ["batch", 256]}, {"y": ["batch", 10]})


def test_a_model_is_quantized_without_samples(perceptron, bits, reference, sqnr_db):
    with pytest.warns(octile.ResultWarning, match="check"):
        result = octile.quantize(perceptron, output="q.onnx", bits=bits, **CPU)
    assert (result["weights_only"], result["samples"], result["check_samples"]) == (True, 0, 0)
    assert Path("q.onnx").stat().st_size < {"w8": 0.33, "w4": 0.2}[bits] * perceptron.stat().st_size
    onnx.checker.check_model("q.onnx", full_check=True)

    feed = {"x": np.random.default_rng(1).normal(size=(33, 256)).astype(np.float32)}
    plain = reference("q.onnx", feed)["y"]
    (stock,) = onnxruntime.InferenceSession("q.onnx", providers=["CPUExecutionProvider"]).run(None, feed)
    assert sqnr_db(plain, reference(perceptron, feed)["y"]) > LEAST_DB[bits]
    assert sqnr_db(stock, plain) > SAME_DB
    assert sqnr_db(run_in_octile("q.onnx", feed)["y"], plain) > SAME_DB

    with pytest.warns(octile.ResultWarning, match="check"):
        octile.quantize(perceptron, output="again.onnx", plan="q.plan.json", **CPU)
    assert constants_of("again.onnx") == constants_of("q.onnx")


@pytest.mark.parametrize("options", [{"rounding": "gptq"}, {"calibrator": "entropy"}, {"bits": 6}], ids=str)
def test_what_needs_samples_is_refused_without_them(perceptron, options):
    with pytest.raises(octile.InputError, match="--data"):
        octile.quantize(perceptron, output="q.onnx", **options, **CPU)


def write_block(kind):
    """A normalization with a few strong channels, and what may follow it."""
    builder = Builder()
    add, linear, rng = builder.add, builder.linear, builder.rng
    gains = builder.constant(np.where(np.arange(128) % 32 == 5, 40.0, 1.0))
    if kind == "root mean square":
        x = add("RMSNormalization", "x", gains)
    else:
        x = add("LayerNormalization", "x", gains, rng.normal(size=128))
    if kind == "gate":
        opening = linear(x, 128, 96, 0.1)
        values = add("Add", linear(x, 128, 96), rng.normal(size=96))
        x = linear(add("Mul", add("Mul", opening, add("Sigmoid", opening)), values), 96, 128)
    elif kind == "flattened":
        x = add("Gemm", add("Reshape", x, [-1, 128]), rng.normal(size=(128, 128)), rng.normal(size=128), transB=1)
        x = add("Reshape", x, [-1, 4, 128])
    elif kind == "halved rows":
        x = add("Reshape", add("Gemm", add("Reshape", x, [-1, 64]), rng.normal(size=(64, 64))), [-1, 4, 128])
    elif kind == "square":
        x = linear(add("Mul", x, x), 128, 128)
    elif kind == "residual":
        x = add("Add", x, linear(x, 128, 128))
    elif kind == "normalized residual":
        x = add("Tanh", add("LayerNormalization", add("Add", x, linear(x, 128, 128)), np.ones(128)))
    elif kind == "shared gains":
        x = add("Add", linear(x, 128, 128), add("Mul", "x", gains))
    else:
        x = linear(x, 128, 128)
    linear(x, 128, 32, outputs=["y"])
    return builder.save(Path("float.onnx"), {"x": ["batch", 4, 128]}, {"y": ["batch", 4, 32]}, opset=23)


SCALED_BLOCKS = ["plain", "root mean square", "gate", "flattened", "residual"]


@pytest.mark.parametrize("kind", [*SCALED_BLOCKS, "halved rows", "square", "normalized residual", "shared gains"])
def test_scaling_helps_4_bit_weights_and_changes_no_float_result(kind, reference, sqnr_db):
    model = write_block(kind)
    samples, unseen = np.random.default_rng(1).normal(size=(2, 128, 4, 128)).astype(np.float32)
    octile.quantize(model, samples, "q.onnx", bits="w4", **CPU)
    plan = json.loads(Path("q.plan.json").read_text())
    nearest = [{key: entry[key] for key in entry.keys() - {"levels", "scales"}} for entry in plan["packed"]]

    def error_db(file):
        return sqnr_db(reference(file, {"x": unseen})["y"], reference(model, {"x": unseen})["y"])

    def with_edits(**edits):
        Path("edited.json").write_text(json.dumps(plan | edits))
        with pytest.warns(octile.ResultWarning, match="check"):
            octile.quantize(model, output="edited.onnx", plan="edited.json", **CPU)
        return error_db("edited.onnx")

    assert len(plan["equalizations"]) == (2 if kind == "gate" else int(kind in SCALED_BLOCKS))
    assert with_edits(packed=[entry for entry in nearest if entry["bits"] == 8]) > 40
    if kind in SCALED_BLOCKS:
        scaled = with_edits(packed=nearest)
        assert scaled > with_edits(packed=nearest, equalizations=[]) + 1
        assert error_db("q.onnx") > scaled - 0.5
    Path("edited.json").write_text(
        json.dumps(plan | {"packed": nearest, "equalizations": [{"tensor": "x", "factors": [2]}]})
    )
    with pytest.raises(octile.InputError, match="no constants can take its factors"):
        octile.quantize(model, output="refused.onnx", plan="edited.json", **CPU)


@pytest.mark.parametrize("kind", ["plain", "gate", "residual"])
def test_each_packed_layer_has_the_error_that_it_makes_alone(kind, bits, reference, sqnr_db):
    model = write_block(kind)
    samples = np.random.default_rng(1).normal(size=(32, 4, 128)).astype(np.float32)
    octile.quantize(model, samples, "q.onnx", bits=bits, **CPU)
    plan = json.loads(Path("q.plan.json").read_text())
    analysis = octile.analyze(model, "q.onnx", samples, **CPU)
    assert analysis["notes"] == []
    layers = {layer["name"]: layer for layer in analysis["layers"]}
    assert len(layers) == len(plan["packed"])

    nodes = {node.input[1]: node.name for node in onnx.load(model).graph.node if node.op_type == "MatMul"}
    for entry in plan["packed"]:
        Path("q.plan.json").write_text(json.dumps(plan | {"packed": [entry]}))
        with pytest.warns(octile.ResultWarning, match="check"):
            octile.quantize(model, output="one.onnx", plan="q.plan.json", **CPU)
        layer = layers[nodes[entry["name"]]]
        alone = sqnr_db(reference("one.onnx", {"x": samples})["y"], reference(model, {"x": samples})["y"])
        assert alone - 3 < layer["output_sqnr_db"] < alone + 0.1  # It is that of the worst slice.
        if entry is plan["packed"][-1]:
            assert layer["own_sqnr_db"] == pytest.approx(alone, abs=0.1)
        assert (layer["cause"], layer["remedy"].endswith("=int8")) == ("weights", entry["bits"] == 4)

    Path("q.plan.json").unlink()
    notes = octile.analyze(model, "q.onnx", samples, **CPU)["notes"]
    assert any("--plan" in note for note in notes) == bool(plan["equalizations"])


def random_bytes(builder, *shape):
    return builder.rng.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("depth", "block"), [(128, 32), (80, 32), (200, 128), (40, 16)])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("width", [4, 8])
def test_mat_mul_n_bits(width, has_zero_points, depth, block, reference, sqnr_db):
    builder = Builder()
    columns, blocks = 37, -(-depth // block)
    weights = [
        random_bytes(builder, columns, blocks, block * width // 8),
        builder.rng.uniform(0.5, 2, (columns, blocks)),
    ]
    if has_zero_points:
        weights.append(random_bytes(builder, columns, -(-blocks * width // 8)))
    sizes = {"K": depth, "N": columns, "bits": width, "block_size": block}
    builder.add("MatMulNBits", "x", *weights, outputs=["y"], domain=MICROSOFT, **sizes)
    file = builder.save("m.onnx", {"x": [1, "rows", depth]}, {"y": [1, "rows", columns]})
    for rows in (1, 19):
        feed = {"x": builder.rng.normal(size=(1, rows, depth)).astype(np.float32)}
        assert sqnr_db(run_in_octile(file, feed)["y"], reference(file, feed)["y"]) > 60


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("storage", ["INT4", "UINT4", "bytes of 4 bits", "bytes of 8 bits"])
def test_gather_block_quantized(storage, has_zero_points, reference):
    builder = Builder()
    width = 8 if storage == "bytes of 8 bits" else 4

    def levels(rows, columns):
        if storage.startswith("bytes"):
            return random_bytes(builder, rows, columns * width // 8)
        values = builder.rng.integers(0, 16, (rows, columns)) - (8 if storage == "INT4" else 0)
        return values.astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, storage)))

    inputs = [levels(50, 128), "ids", builder.rng.uniform(0.5, 2, (50, 4)), *([levels(50, 4)] * has_zero_points)]
    builder.add("GatherBlockQuantized", *inputs, outputs=["y"], domain=MICROSOFT, bits=width, block_size=32)
    file = builder.save("m.onnx", {"ids": (TensorProto.INT64, [2, "n"])}, {"y": [2, "n", 128]}, opset=21)
    feed = {"ids": np.array([[0, 49, 7], [7, -1, 20]])}
    np.testing.assert_allclose(run_in_octile(file, feed)["y"], reference(file, feed)["y"], rtol=1e-6)


@pytest.mark.parametrize("turning", [DEPTH, DEPTH // 2])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [[2, HEADS, 5, DEPTH], [2, 5, HEADS * DEPTH]], ids=["by head", "flat"])
@pytest.mark.parametrize("domain", ["", MICROSOFT])
def test_rotary_embedding(domain, shape, interleaved, turning, reference):
    builder = Builder()
    tables = [np.cos(ANGLES[:, : turning // 2]), np.sin(ANGLES[:, : turning // 2])]
    inputs = ["positions", *tables] if domain else [*tables, "positions"]
    attributes = {"interleaved": interleaved, "num_heads": HEADS, "rotary_embedding_dim": turning % DEPTH}
    builder.add("RotaryEmbedding", "x", *inputs, outputs=["y"], domain=domain, **attributes)
    file = builder.save("m.onnx", {"x": shape, "positions": (TensorProto.INT64, [2, 5])}, {"y": shape}, opset=23)
    feed = {"x": builder.rng.normal(size=shape).astype(np.float32), "positions": builder.rng.integers(0, 90, (2, 5))}
    # The other forms may go to the fallback, but must not be taken for this one.
    is_genais = domain == MICROSOFT and not interleaved and turning == DEPTH
    np.testing.assert_allclose(run_in_octile(file, feed, is_genais)["y"], reference(file, feed)["y"], atol=1e-5)


@pytest.mark.parametrize("target", ["ort", "ort:qlinear", "openvino"])
def test_weights_alone_keep_all_their_bits_for_other_runtimes(model, images, reference, sqnr_db, target):
    result = octile.quantize(model, images, "w8.onnx", bits="w8", target=target, **CPU)
    assert not any("7 bits" in note for note in result["notes"])
    feed = {"image": images}
    assert sqnr_db(reference("w8.onnx", feed)["logits"], reference(model, feed)["logits"]) > LEAST_DB["w8"]
