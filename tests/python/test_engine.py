import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import octile
import onnx
import pytest
import torch


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')


@pytest.fixture(scope="module")
def engine(quantized):
    return octile.Engine(quantized, device="cpu")


@pytest.fixture(scope="module")
def logits(engine, images):
    return engine.run(images)["logits"]


def test_it_follows_onnx_runtime(engine, logits, quantized, images, reference, sqnr_db):
    assert engine.device == "cpu"
    assert engine.inputs == [octile.TensorSpec("image", "float32", ("batch", 1, 28, 28))]
    assert isinstance(logits, np.ndarray)
    assert sqnr_db(logits, reference(quantized, {"image": images})["logits"]) > 35


@pytest.mark.parametrize(
    "form",
    [
        lambda x: {"image": x, "comment": "not an input"},
        lambda x: [x],
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"\0" * 4 + x.tobytes(), np.float32, offset=4).reshape(x.shape),
        OnlyDlpack,
    ],
)
def test_every_form_of_input_gives_the_same(form, engine, images, logits):
    np.testing.assert_array_equal(engine.run(form(images))["logits"], logits)


def test_tensors_give_tensors(engine, images, logits):
    assert torch.equal(engine.run(torch.from_numpy(images).requires_grad_())["logits"], torch.from_numpy(logits))


def test_outputs_outlive_later_runs_and_the_engine(quantized, images, logits):
    engine = octile.Engine(quantized, device="cpu")
    first = engine.run(images)["logits"]
    engine.run(images[::-1])["logits"][:] = 0
    del engine
    gc.collect()
    np.testing.assert_array_equal(first, logits)


@pytest.mark.parametrize("name", ["float16", "double", "int8", "uint16", "int64", "bool"])
def test_types_and_scalars_pass_through(name):
    engine = octile.Engine(
        parsed(f"m ({name} a, {name}[N] b) => ({name} z, {name}[N] y) {{ z = Identity(a) y = Identity(b) }}")
    )
    outputs = engine.run([np.ones((), name), np.zeros(0, name)])
    assert [(key, value.dtype, value.tolist()) for key, value in outputs.items()] == [("z", name, 1), ("y", name, [])]


def test_a_proto_with_weights_outlives_its_temporary_file(model, images, reference):
    outputs = octile.Engine(onnx.load(model), device="cpu").run(images)
    np.testing.assert_allclose(outputs["logits"], reference(model, {"image": images})["logits"], atol=1e-3)


def test_enqueue_writes_in_place(engine, images, logits):
    output = torch.empty(engine.output_shapes({"image": images.shape})["logits"])
    engine.enqueue(torch.from_numpy(images).clone(), output)
    np.testing.assert_array_equal(output, logits)
    with pytest.raises(octile.InputError, match="'logits' is float32, not float64"):
        engine.enqueue(images, output.double())
    with pytest.raises(octile.InputError, match="not contiguous"):
        engine.enqueue(images, output.T.contiguous().T)


def test_shapes_are_unknown_where_onnx_runtime_runs():
    assert (
        octile.Engine(parsed("m (float[N] x) => (int64[1, M] y) { y = NonZero(x) }")).output_shapes({"x": [4]}) is None
    )


def test_a_saved_engine_runs_the_same(engine, images, logits):
    engine.save("m.engine")
    np.testing.assert_array_equal(octile.Engine(Path("m.engine"), device="cpu").run(images)["logits"], logits)


@pytest.mark.parametrize("own_contexts", [False, True])
def test_threads(own_contexts, engine, images, logits):
    def run(rows):
        context = engine.new_context() if own_contexts else engine
        return all(np.array_equal(context.run(images[:rows])["logits"], logits[:rows]) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, [1, 5, 5, 8, 13, 5]))


def test_other_threads_go_on_while_it_runs(quantized):
    """With switching off, the second thread gets its turn before the print only if a call gives up the GIL."""
    script = f"""
import sys, threading, numpy, octile
engine, images = octile.Engine({str(quantized)!r}, device="cpu", threads=1), numpy.zeros((64, 1, 28, 28), "f")
sys.setswitchinterval(1000)
go, seen = threading.Event(), []
threading.Thread(target=lambda: seen.append(go.wait())).start()
go.set()
for _ in range(2000):
    if not seen:
        engine.run(images)
print(seen)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[True]\n"


def test_errors_are_exceptions(engine, images, monkeypatch):
    for inputs, message in [
        (images.astype(np.float64), "is float32, not float64"),
        (images[..., :27], "has the shape"),
        ({"picture": images}, "needs a tensor for 'image', but was given 'picture'"),
        ([images, images], "2 were given"),
        ("text", "not numbers"),
    ]:
        with pytest.raises(octile.InputError, match=message):
            engine.run(inputs)
    with pytest.raises(octile.InputError, match="Cannot read the model"):
        octile.Engine(os.fsdecode(b"missing-\xff.onnx"))
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(octile.InputError, match="after a fork"):
        engine.run(images)


USES = {
    "octile": "octile.Engine(model, device='cpu').run(x)['logits'].argmax()",
    "onnxruntime": "onnxruntime.InferenceSession(model).run(None, {'image': x})[0].argmax()",
    "onnx": "onnx.checker.check_model(onnx.shape_inference.infer_shapes(onnx.load(model)))",
    "torch": "torch.nn.functional.conv2d(torch.from_numpy(x), torch.ones(1, 1, 3, 3)).numel()",
}


# Each of the others comes first once, and Octile has each place.
@pytest.mark.parametrize("order", list(itertools.permutations(USES))[::7])
def test_it_works_beside_the_others_in_any_order(order, model):
    lines = ["import numpy", f"model, x = {str(model)!r}, numpy.ones((1, 1, 28, 28), 'f')"]
    lines += [f"import {name}; {USES[name]}" for name in order]
    lines += [f"assert {USES['octile']} == {USES['onnxruntime']}", USES["onnx"], USES["torch"]]
    lines += ["try: octile.Engine('missing')", "except octile.InputError: print('caught')"]
    assert subprocess.check_output([sys.executable, "-c", "\n".join(lines)], text=True) == "caught\n"


def test_it_loads_only_its_own_libraries_and_the_c_library():
    native = Path(octile.__file__).parent / "_native"
    for file in [native / "bin/octile", *native.glob("lib/*.so")]:
        for line in subprocess.check_output(["ldd", file], text=True).splitlines():
            name, _, place = line.strip().partition(" => ")
            system = ("libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s.")
            assert not place or name.startswith(system) or place.startswith(str(native)), line
