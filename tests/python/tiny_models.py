"""Small seeded models, and a loop that generates with ONNX Runtime alone."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, CONTEXT, LAYERS, HEADS, CACHED_HEADS, DEPTH = 250, 96, 2, 4, 2, 32
WIDTH = HEADS * DEPTH
MICROSOFT = "com.microsoft"
SOURCE_CACHES = ("present.0.encoder.key", "present.0.encoder.value")


class Builder:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.nodes, self.constants = [], []

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, *inputs, outputs=None, **attributes):
        """Inputs that are not names become constants. Returns the name of the first output."""
        name = f"{op}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, outputs or [f"{name}_out"], name, **attributes))
        return self.nodes[-1].output[0]

    def linear(self, x, rows, columns, gain=1.0, **more):
        return self.add("MatMul", x, self.rng.normal(0, gain / np.sqrt(rows), (rows, columns)), **more)

    def save(self, file, inputs, outputs, opset=18):
        """`inputs` and `outputs` give each name its shape, which follows its type if that is not float."""

        def declared(specs):
            typed = {
                name: spec if isinstance(spec, tuple) else (TensorProto.FLOAT, spec) for name, spec in specs.items()
            }
            return [helper.make_tensor_value_info(name, *spec) for name, spec in typed.items()]

        graph = helper.make_graph(self.nodes, "tiny", declared(inputs), declared(outputs), self.constants)
        opsets = [helper.make_opsetid("", opset)]
        if any(node.domain for node in self.nodes):
            opsets.append(helper.make_opsetid(MICROSOFT, 1))
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), file)
        return file


FREQUENCIES = 10_000 ** -np.linspace(0, 1, DEPTH // 2, endpoint=False)
ANGLES = np.outer(np.arange(CONTEXT), FREQUENCIES)


def spelled_attention(builder):
    """As Optimum exports Llama's. Returns a function that adds it to a layer."""
    add = builder.add
    angles = add("Mul", add("Unsqueeze", add("Cast", "position_ids", to=TensorProto.FLOAT), [1, 3]), FREQUENCIES)
    angles = add("Concat", angles, angles, axis=-1)
    cosines, sines = add("Cos", angles), add("Sin", angles)
    past = add("Gather", add("Shape", "past_key_values.0.key"), 2)
    total = add("Add", past, add("Gather", add("Shape", "input_ids"), 1))
    earlier = add("LessOrEqual", add("Range", 0, total, 1), add("Unsqueeze", add("Range", past, total, 1), [1]))
    shown = add("And", earlier, add("Unsqueeze", add("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2]))
    mask = add("Where", shown, 0.0, np.finfo(np.float32).min)

    def by_head(x, heads):
        return add("Transpose", add("Reshape", x, [0, 0, heads, DEPTH]), perm=[0, 2, 1, 3])

    def turned(x):
        first, second = add("Slice", x, [0], [DEPTH // 2], [3]), add("Slice", x, [DEPTH // 2], [DEPTH], [3])
        return add("Add", add("Mul", x, cosines), add("Mul", add("Concat", add("Neg", second), first, axis=-1), sines))

    def cached(x, name):
        whole = add("Concat", f"past_key_values.{name}", x, axis=-2, outputs=[f"present.{name}"])
        repeated = add("Expand", add("Unsqueeze", whole, [2]), [1, 1, HEADS // CACHED_HEADS, 1, 1])
        return add("Reshape", repeated, [0, HEADS, -1, DEPTH])

    def attend(layer, queries, keys, values):
        keys = cached(turned(by_head(keys, CACHED_HEADS)), f"{layer}.key")
        values = cached(by_head(values, CACHED_HEADS), f"{layer}.value")
        scores = add("MatMul", turned(by_head(queries, HEADS)), add("Transpose", keys, perm=[0, 1, 3, 2]))
        weights = add("Softmax", add("Add", add("Mul", scores, DEPTH**-0.5), mask), axis=-1)
        return add("Reshape", add("Transpose", add("MatMul", weights, values), perm=[0, 2, 1, 3]), [0, 0, WIDTH])

    return attend


def fused_attention(builder):
    """As ONNX Runtime GenAI writes it."""
    add = builder.add
    last = add("Cast", add("Sub", add("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    total = add("Cast", add("Gather", add("Shape", "attention_mask"), 1), to=TensorProto.INT32)
    tables = [builder.constant(np.cos(ANGLES)), builder.constant(np.sin(ANGLES))]

    def attend(layer, *projections):
        return add(
            "GroupQueryAttention",
            *projections,
            *(f"past_key_values.{layer}.key", f"past_key_values.{layer}.value", last, total, *tables),
            outputs=[f"attended{layer}", f"present.{layer}.key", f"present.{layer}.value"],
            domain=MICROSOFT,
            num_heads=HEADS,
            kv_num_heads=CACHED_HEADS,
            do_rotary=1,
        )

    return attend


def cross_attention(builder, x):
    add = builder.add

    def heads(tokens, **more):
        split = add("Reshape", builder.linear(tokens, WIDTH, WIDTH), [0, 0, HEADS, DEPTH])
        return add("Transpose", split, perm=[0, 2, 1, 3], **more)

    keys, values = (heads("encoder_hidden_states", outputs=[name]) for name in SOURCE_CACHES)
    scores = add("MatMul", heads(x), add("Transpose", keys, perm=[0, 1, 3, 2]))
    mixed = add("MatMul", add("Softmax", add("Mul", scores, DEPTH**-0.5), axis=-1), values)
    return add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def write_decoder(folder, spelling, source=None):
    """A Llama with grouped heads, in the spelling "optimum" or "genai". Both have the same weights.

    `source` is the shape of an encoder's result that it reads.
    """
    builder = Builder()
    add, linear = builder.add, builder.linear
    attend = {"optimum": spelled_attention, "genai": fused_attention}[spelling](builder)

    def normalized(x):
        root = add("Sqrt", add("Add", add("ReduceMean", add("Pow", x, 2.0), [-1]), 1e-5))
        return add("Mul", builder.rng.uniform(0.8, 1.2, WIDTH), add("Mul", x, add("Div", 1.0, root)))

    x = add("Gather", builder.rng.normal(size=(VOCABULARY, WIDTH)), "input_ids")
    if source:
        x = add("Add", x, cross_attention(builder, x))
    for layer in range(LAYERS):
        inner = normalized(x)
        projections = [linear(inner, WIDTH, heads * DEPTH) for heads in (HEADS, CACHED_HEADS, CACHED_HEADS)]
        x = add("Add", x, linear(attend(layer, *projections), WIDTH, WIDTH))
        inner = normalized(x)
        gate = linear(inner, WIDTH, 2 * WIDTH)
        gated = add("Mul", add("Mul", gate, add("Sigmoid", gate)), linear(inner, WIDTH, 2 * WIDTH))
        x = add("Add", x, linear(gated, 2 * WIDTH, WIDTH))
    linear(normalized(x), WIDTH, VOCABULARY, 1.5, outputs=["logits"])

    inputs = {
        "input_ids": (TensorProto.INT64, ["batch", "new"]),
        "attention_mask": (TensorProto.INT64, ["batch", "all"]),
    }
    if spelling == "optimum":
        inputs["position_ids"] = inputs["input_ids"]
    outputs = {"logits": ["batch", "new", VOCABULARY]}
    if source:
        inputs["encoder_hidden_states"] = source
        outputs |= {name: ["batch", HEADS, "source", DEPTH] for name in SOURCE_CACHES}
    for name in (f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")):
        inputs[f"past_key_values.{name}"] = ["batch", CACHED_HEADS, "past", DEPTH]
        outputs[f"present.{name}"] = ["batch", CACHED_HEADS, "all", DEPTH]
    if spelling == "optimum":
        (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    else:
        (folder / "genai_config.json").write_text(json.dumps({"model": {"context_length": CONTEXT}}))
    return builder.save(folder / ("decoder_model.onnx" if source else "model.onnx"), inputs, outputs)


def write_translator(folder):
    """Its two parts have the same names for different weights. Returns the decoder's file."""
    builder = Builder()
    x = builder.add("Gather", builder.rng.normal(size=(VOCABULARY, 64)), "input_ids")
    gains = np.where(builder.rng.random(64) < 0.1, 5.0, 0.5)
    x = builder.linear(builder.add("LayerNormalization", x, gains), 64, 64)
    builder.linear(x, 64, WIDTH, outputs=["last_hidden_state"])
    tokens, states = (TensorProto.INT64, ["batch", "source"]), ["batch", "source", WIDTH]
    builder.save(folder / "encoder_model.onnx", {"input_ids": tokens}, {"last_hidden_state": states})
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 0}))
    return write_decoder(folder, "optimum", states)


def random_tokens(*lengths, seed=1):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, VOCABULARY, length).tolist() for length in lengths]


class PlainLoop:
    """A decoder in stock ONNX Runtime, one sequence at a time."""

    def __init__(self, file, optimize=False):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.caches = [name for name in self.inputs if name.startswith("past_key_values")]

    def feed(self, tokens, caches=None):
        caches = caches or [np.zeros((1, CACHED_HEADS, 0, DEPTH), np.float32)] * len(self.caches)
        past = caches[0].shape[2]
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, past + len(tokens)), np.int64),
            "position_ids": np.arange(past, past + len(tokens))[None],
            **dict(zip(self.caches, caches, strict=True)),
        }
        return {name: feed[name] for name in self.inputs}

    def step(self, tokens, caches=None):
        presents = [name.replace("past_key_values", "present") for name in self.caches]
        logits, *caches = self.session.run(["logits", *presents], self.feed(tokens, caches))
        return logits[0], caches

    def logits(self, tokens):
        return self.step(tokens)[0]

    def greedy(self, prompt, count, suppressed=(), suppressed_first=()):
        made, caches = [], None
        while len(made) < count:
            logits, caches = self.step(made[-1:] or prompt, caches)
            logits[-1, [*suppressed, *(() if made else suppressed_first)]] = -np.inf
            made.append(int(logits[-1].argmax()))
        return made


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
