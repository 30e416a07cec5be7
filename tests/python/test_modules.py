import octile
import pytest
import torch
from torch import nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_module_is_quantized_as_in_evaluation_and_left_as_it_was(reference, sqnr_db):
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.Conv2d(16, 16, 3))
    module[1].running_mean.normal_(0, 0.1)
    module[4].eval()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    data = torch.randn(40, 3, 12, 12)
    result = octile.quantize(module, data[:32].split(8), "q.onnx", example_inputs=data[:1], effort="fast")
    assert result["int8_mac_share"] == 1
    assert [layer.training for layer in module] == [True, True, True, True, False]
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert sqnr_db(reference("q.onnx", {"input": data[32:].numpy()})["output"], module.eval()(data[32:]).detach()) > 25


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, ids, unused=None, mask=None, double=False):
        states = self.embedding(ids) * mask[..., None] * (2 if double else 1)
        return {"states": states, "pooled": (states.sum(1), None)}


def test_names_are_kept_and_tokens_may_be_of_any_number():
    module = Named()
    example = {"mask": torch.ones(1, 5), "ids": torch.arange(5)[None], "double": True}
    engine = octile.Engine(module, example_inputs=example, device="cpu")
    assert engine.inputs == [("mask", "float32", ("batch", "sequence")), ("ids", "int64", ("batch", "sequence"))]
    feed = {"ids": torch.randint(10, (3, 9)), "mask": torch.rand(3, 9)}
    outputs = engine.run(feed)
    assert list(outputs) == ["states", "pooled_0"]
    torch.testing.assert_close(outputs["pooled_0"], module(**feed, double=True)["pooled"][0])


@pytest.mark.parametrize(("batch_first", "shape"), [(True, ("batch", 2, 4)), (False, (5, 2, 4))])
def test_time_is_not_taken_for_the_batch(batch_first, shape):
    module, example = nn.LSTM(4, 8, batch_first=batch_first), torch.randn(5, 2, 4)
    engine = octile.Engine(module, example_inputs=example, device="cpu")
    assert engine.inputs[0].shape == shape
    torch.testing.assert_close(engine.run(example)["output_0"], module(example)[0])


class BakesInItsBatch(nn.Module):
    def forward(self, x):
        return x.reshape(len(x.tolist()), -1)


def test_a_trace_that_only_fits_one_batch_is_not_used():
    engine = octile.Engine(BakesInItsBatch(), example_inputs=torch.ones(3, 2, 2), device="cpu")
    assert engine.run(torch.ones(3, 2, 2))["output"].shape == (3, 4)


class Unrepeatable(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


def test_an_export_that_differs_is_refused():
    with pytest.raises(octile.InputError, match="'output' differs from the module's"):
        octile.Engine(Unrepeatable(), example_inputs=torch.zeros(1, 64))


def test_example_inputs_are_asked_for():
    with pytest.raises(octile.InputError, match="without example_inputs"):
        octile.quantize(nn.Linear(2, 2), [torch.ones(2)], "q.onnx")
