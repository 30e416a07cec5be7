import numpy as np
import octile
import onnx
import pytest
import torch
from tiny_models import PlainLoop, log_softmax, random_tokens, write_decoder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def engine(quantized):
    return octile.Engine(quantized, device="cuda")


@pytest.fixture(scope="module")
def logits(engine, images):
    return engine.run(images)["logits"]


@pytest.fixture(scope="module")
def with_fallback():
    text = '<ir_version: 8, opset_import: ["": 17]> m (float[N] x) => (int64[1, M] y) { y = NonZero(x) }'
    return octile.Engine(onnx.parser.parse_model(text), device="cuda")


def test_it_follows_onnx_runtime(engine, logits, quantized, images, reference, sqnr_db):
    assert engine.device == "cuda:0"
    assert sqnr_db(logits, reference(quantized, {"image": images})["logits"]) > 35


def test_tensors_are_read_where_they_are(engine, images, logits):
    """A CUDA graph allows no trip through the host, and shows later values only if it reads the caller's own memory."""
    source = torch.zeros(images.shape, device="cuda")
    engine.run(source)
    graph = torch.cuda.CUDAGraph()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.cuda.graph(graph):
        output = engine.run(source)["logits"]
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    source.copy_(torch.from_numpy(images))
    graph.replay()
    np.testing.assert_array_equal(output.cpu(), logits)


def test_work_follows_the_current_stream(engine, images, logits):
    source = torch.from_numpy(images).cuda()
    torch.cuda.synchronize()
    outputs = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000)
            outputs.append(engine.run(source + 0)["logits"].clone())
    torch.cuda.synchronize()
    assert all(np.array_equal(output.cpu(), logits) for output in outputs)


def test_strided_and_misaligned_tensors(engine, images, logits):
    source = torch.from_numpy(images).cuda()
    shifted = torch.cat([source.new_zeros(1), source.flatten()])[1:].view_as(source)
    for tensor in (source.mT.contiguous().mT, shifted):
        np.testing.assert_array_equal(engine.run(tensor)["logits"].cpu(), logits)


def test_a_cpu_engine_and_a_fallback_return_cuda_tensors(quantized, with_fallback, images):
    assert octile.Engine(quantized, device="cpu").run(torch.from_numpy(images).cuda())["logits"].is_cuda
    output = with_fallback.run(torch.tensor([0.0, 2.0, 3.0], device="cuda"))["y"]
    assert output.is_cuda
    assert output.tolist() == [[1, 2]]


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_get_their_own_arrays(library, engine, with_fallback, images, logits, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip(library)
    source = arrays.asarray(images)
    for tensor in (source, source.swapaxes(2, 3).copy().swapaxes(2, 3)):
        output = engine.run(tensor)["logits"]
        assert type(output) is type(source)
        assert output.tolist() == logits.tolist()
    assert with_fallback.run(arrays.asarray([0, 2, 3], dtype="float32"))["y"].tolist() == [[1, 2]]


def test_enqueue_refuses_host_memory(engine, images):
    with pytest.raises(octile.InputError, match="is on cuda:0, but 'image' is on cpu"):
        engine.enqueue(images, torch.empty(len(images), 10, device="cuda"))


def test_a_module_and_its_data_may_be_on_the_gpu():
    torch.manual_seed(0)
    module, data = torch.nn.Conv2d(16, 16, 3).cuda(), torch.randn(40, 16, 8, 8, device="cuda")
    assert octile.quantize(module, data.split(8), "q.onnx", example_inputs=data[:1])["int8_mac_share"] == 1


def test_exhausted_memory_is_an_error_that_the_engine_survives(engine, images, logits):
    many = np.zeros((1 << 16, 1, 28, 28), np.float32)
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(octile.MachineError, match="memory"):
            engine.run(many)
    finally:
        del ballast
        torch.cuda.empty_cache()
    np.testing.assert_array_equal(engine.run(images)["logits"], logits)


@pytest.mark.parametrize("spelling", ["optimum", "genai"])
@pytest.mark.parametrize("bits", ["w8", "w4"])
def test_a_generator_picks_what_onnx_runtime_finds_likeliest(tmp_path, spelling, bits):
    (tmp_path / "export").mkdir()
    with pytest.warns(octile.ResultWarning, match="not checked"):
        octile.quantize(write_decoder(tmp_path / "export", spelling), output="packed.onnx", bits=bits)
    generator = octile.Generator("packed.onnx", device="cuda")
    prompts = random_tokens(5, 40, 17)
    options = {"max_new_tokens": 30, "stop_tokens": []}
    alone = [generator.generate(prompt, **options) for prompt in prompts]
    for prompt, made in zip(prompts * 2, alone + generator.generate(prompts, **options), strict=True):
        chances = log_softmax(PlainLoop("packed.onnx").logits(prompt + made[:-1]))[len(prompt) - 1 :]
        assert len(made) == 30
        np.testing.assert_allclose(chances[np.arange(30), made], chances.max(-1), atol=0.05)
