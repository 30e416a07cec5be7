"""Edits that give a quantized model with random weights the form that other models have."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx


def keep_weighted_pairs_only(source: Path, target: Path) -> None:
    """Let every operator without weights read the float tensor, as toolkits that wrap only layers leave a model."""
    model = onnx.load(source)
    quantized = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    pairs = [node for node in model.graph.node if node.op_type == "DequantizeLinear" and node.input[0] in quantized]
    floats = {node.output[0]: quantized[node.input[0]] for node in pairs}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "Gemm", "MatMul"):
            node.input[:] = [floats.get(name, name) for name in node.input]
    onnx.save(model, target)


def add_smoothing(file: Path) -> None:
    """Add the gains that trained transformers get: after each GELU, and each LayerNorm that a residual also reads."""
    model = onnx.load(file)
    graph = model.graph
    writers = {output: node.op_type for node in graph.node for output in node.output}
    readers = Counter(name for node in graph.node for name in node.input)
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type.endswith("uantizeLinear")}
    shapes = {constant.name: constant.dims for constant in graph.initializer}
    depths = {
        sources[node.input[0]]: shapes[sources[node.input[1]]][0]
        for node in graph.node
        if node.op_type == "MatMul" and sources.get(node.input[1]) in shapes
    }
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "QuantizeLinear" or node.output[0] not in depths:
            continue
        x = node.input[0]
        if writers[x] in ("Gelu", "Mul") or (writers[x] == "LayerNormalization" and readers[x] > 1):
            gains = np.random.default_rng(position).uniform(0.5, 1, depths[node.output[0]]).astype(np.float32)
            graph.initializer.append(onnx.numpy_helper.from_array(gains, f"{x}.gains"))
            node.input[0] = f"{x}.smoothed"
            graph.node.insert(position, onnx.helper.make_node("Mul", [x, f"{x}.gains"], [node.input[0]]))
    onnx.save(model, file)
