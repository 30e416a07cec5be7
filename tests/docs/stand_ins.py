"""Tiny models and data under the file names that the manual uses.

model.onnx                                    A float classifier from x (batch x 3 x 224 x 224) to logits
images/, val.txt, photo.jpg                   Images in class folders; a list of others with their labels; one more
samples.npz, workdir/                         Preprocessed samples, as arrays and in Dipoorlet's layout
int8.onnx, other.onnx                         The model as quantized by Octile, and by ONNX Runtime
stream.onnx, frames.npz, other-frames.npz     A model with a state, and two streams
calibration.cache, layers.json, profile.json  TensorRT's files
score.py                                      A metric of the reader's own
"""

import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import onnx
from manual import ROOT
from onnx import helper
from onnxruntime.quantization import quantize_static
from PIL import Image

CLASSES = 10
SAMPLES = 40
WIDTH = 16


def save_model(file, nodes, inputs, outputs, weights):
    def declared(shapes):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    constants = [onnx.numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, file.stem, declared(inputs), declared(outputs), constants)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), file)


def write_classifier(file, rng):
    """A residual CNN that takes ImageNet's size. It shrinks the image first, so that even training is quick."""
    nodes = [
        helper.make_node("AveragePool", ["x"], ["small"], "/pool/AveragePool", kernel_shape=[56, 56], strides=[56, 56])
    ]
    weights = {}

    def add_layer(name, source, channels):
        statistics = {f"{name}.{part}": rng.uniform(0.5, 1, WIDTH) for part in ("scale", "shift", "mean", "variance")}
        weights.update(statistics | {f"{name}.weight": rng.normal(0, (9 * channels) ** -0.5, (WIDTH, channels, 3, 3))})
        nodes.extend(
            [
                helper.make_node("Conv", [source, f"{name}.weight"], [f"{name}.conv"], f"/{name}/Conv", pads=[1] * 4),
                helper.make_node(
                    "BatchNormalization", [f"{name}.conv", *statistics], [f"{name}.norm"], f"/{name}/Norm"
                ),
                helper.make_node("Relu", [f"{name}.norm"], [name], f"/{name}/Relu"),
            ]
        )

    add_layer("layer1", "small", 3)
    add_layer("layer2", "layer1", WIDTH)
    # The last class always wins by far, so that every budget is met on every instruction set.
    weights |= {"fc.weight": rng.normal(0, 0.05, (WIDTH, CLASSES)), "fc.bias": np.arange(1, CLASSES + 1)}
    nodes += [
        helper.make_node("Add", ["layer1", "layer2"], ["sum"], "/layer2/Add"),
        helper.make_node("GlobalAveragePool", ["sum"], ["mean"], "/head/GlobalAveragePool"),
        helper.make_node("Flatten", ["mean"], ["features"], "/head/Flatten"),
        helper.make_node("Gemm", ["features", "fc.weight", "fc.bias"], ["logits"], "/fc/Gemm"),
    ]
    save_model(file, nodes, {"x": ["batch", 3, 224, 224]}, {"logits": ["batch", CLASSES]}, weights)


def write_stream(folder, rng):
    nodes = [
        helper.make_node("Concat", ["frame", "state"], ["both"], axis=1),
        helper.make_node("MatMul", ["both", "cell"], ["mixed"]),
        helper.make_node("Tanh", ["mixed"], ["next_state"]),
        helper.make_node("MatMul", ["next_state", "head"], ["y"]),
    ]
    weights = {"cell": rng.normal(0, 0.1, (2 * WIDTH, WIDTH)), "head": rng.normal(0, 0.3, (WIDTH, WIDTH))}
    row = [1, WIDTH]
    save_model(folder / "stream.onnx", nodes, {"frame": row, "state": row}, {"y": row, "next_state": row}, weights)
    for name in ("frames.npz", "other-frames.npz"):
        np.savez(folder / name, frame=rng.normal(size=(SAMPLES, WIDTH)).astype(np.float32))


def write_images(folder, rng):
    def write(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8)).save(file)

    for index in range(SAMPLES):
        write(folder / "images" / str(index % CLASSES) / f"{index}.jpg")
        write(folder / "val" / f"{index}.jpg")
    write(folder / "photo.jpg")
    (folder / "val.txt").write_text("".join(f"{index}.jpg {CLASSES - 1}\n" for index in range(SAMPLES)))


def write_arrays(folder, rng):
    """The same samples as one archive and in Dipoorlet's layout, and ONNX Runtime's quantization on them."""
    x = rng.uniform(-2, 2, (SAMPLES, 3, 4, 4)).astype(np.float32).repeat(56, axis=2).repeat(56, axis=3)
    np.savez_compressed(folder / "samples.npz", x=x, labels=np.arange(SAMPLES) % CLASSES)
    (folder / "workdir" / "x").mkdir(parents=True)
    for index, sample in enumerate(x):
        sample.tofile(folder / "workdir" / "x" / f"{index}.bin")
    feeds = iter([{"x": x}])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(folder / "model.onnx", folder / "other.onnx", reader, per_channel=True)


def write_quantized(folder, environment):
    def quantize(*flags):
        command = ["octile", "quantize", "model.onnx", "--data", "images", "--preprocess", "imagenet", *flags]
        subprocess.run(command, cwd=folder, env=environment, check=True)

    quantize("-o", "int8.onnx")
    quantize("-o", "old.onnx", "--target", "trt", "--effort", "fast")
    (folder / "old.calibration.cache").rename(folder / "calibration.cache")
    for file in folder.glob("old.*"):
        file.unlink()


def write_checkout(folder, program):
    """What the README and the examples take from a built checkout. The scripts skip a download that is there."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "build" / "bin").mkdir(parents=True)
    (folder / "build" / "bin" / "octile").symlink_to(program)
    for example in ("resnet18", "vit"):
        (folder / "out" / example).mkdir(parents=True)
        shutil.copy(folder / "model.onnx", folder / "out" / example / f"{example}.onnx")


def write_stand_ins(folder, program, environment):
    rng = np.random.default_rng(0)
    write_classifier(folder / "model.onnx", rng)
    write_stream(folder, rng)
    write_images(folder, rng)
    write_arrays(folder, rng)
    write_quantized(folder, environment)
    write_checkout(folder, program)
    for name in ("layers.json", "profile.json"):
        shutil.copy(ROOT / "tests" / "analysis" / "trtexec" / name, folder)
    (folder / "score.py").write_text("print(1.0)\n")
