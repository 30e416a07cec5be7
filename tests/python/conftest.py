"""Tests of the installed package. `make test` installs it first."""

from pathlib import Path

import numpy as np
import octile
import onnxruntime
import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "fashion_mnist"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model():
    return EXAMPLE / "model.onnx"


@pytest.fixture(scope="session")
def labelled():
    """48 images as the model takes them, and their labels."""
    with np.load(EXAMPLE / "test.npz") as arrays:
        return arrays["image"][:48].astype(np.float32).reshape(-1, 1, 28, 28), arrays["labels"][:48].astype(np.int64)


@pytest.fixture(scope="session")
def images(labelled):
    return labelled[0]


@pytest.fixture(scope="session")
def quantized(model, tmp_path_factory):
    output = tmp_path_factory.mktemp("quantized") / "int8.onnx"
    octile.quantize(model, EXAMPLE / "calibration.npz", output, samples=64, effort="fast", device="cpu")
    return output


@pytest.fixture(scope="session")
def reference():
    """Runs a model in ONNX Runtime with optimizations off."""

    def run(file, feed):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))

    return run


@pytest.fixture(scope="session")
def sqnr_db():
    def measure(actual, expected):
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        assert actual.shape == expected.shape
        return 10 * np.log10(np.sum(expected**2) / (np.sum((actual - expected) ** 2) + 1e-30))

    return measure
