"""ONNX Runtime's quantize_static, used as its manual advises: pre-processed first, Q/DQ, per-channel weights."""

import contextlib
import io
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import onnx
from measure import Tensors
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import HistogramCalibrater

# The fourth, Distribution, is meant for FP8.
CALIBRATORS = ("MinMax", "Entropy", "Percentile")
PER_CHANNEL_OPSET = 13
ACTIVATION_BYTES = 2 << 30


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Tensors]) -> None:
        self.remaining = iter(feeds)

    def get_next(self) -> Tensors | None:
        return next(self.remaining, None)


def output_groups(session: Any, feeds: Sequence[Tensors]) -> Iterator[list[Any]]:
    """Split a session's outputs into groups whose values for all the feeds fit in ACTIVATION_BYTES."""
    group: list[Any] = []
    size = 0
    for output, value in zip(session.get_outputs(), session.run(None, feeds[0]), strict=True):
        needed = value.nbytes * len(feeds)
        if group and size + needed > ACTIVATION_BYTES:
            yield group
            group, size = [], 0
        group.append(output)
        size += needed
    yield group


def narrowed(session: Any, outputs: list[Any]) -> SimpleNamespace:
    """A view of a session that has only some of its outputs."""
    return SimpleNamespace(
        get_inputs=session.get_inputs,
        get_outputs=lambda: outputs,
        run=lambda _, feed: [value.copy() for value in session.run([output.name for output in outputs], feed)],
    )


def bounded_memory(feeds: Sequence[Tensors]) -> contextlib.AbstractContextManager[Any]:
    """Make the histogram calibrators, which hold every activation of every sample, take a few tensors at a time.

    Each tensor's histogram is still made from all the samples at once, so the model does not change. It would if the
    samples were split instead, because the first part would set the bins.
    """
    collect_all = HistogramCalibrater.collect_data

    def collect_in_groups(calibrator: Any, _: Reader) -> None:
        session = calibrator.infer_session
        for group in output_groups(session, feeds):
            calibrator.infer_session = narrowed(session, group)
            collect_all(calibrator, Reader(feeds))

    return mock.patch.object(HistogramCalibrater, "collect_data", collect_in_groups)


def preprocess(model: Path, output: Path, *, optimize: bool) -> None:
    proto = onnx.load(model)
    # Old exporters list weights as inputs, which stops ONNX Runtime from folding and quantizing them.
    weights = {initializer.name for initializer in proto.graph.initializer}
    for listed in [value for value in proto.graph.input if value.name in weights]:
        proto.graph.input.remove(listed)
    proto.ir_version = max(proto.ir_version, 7)
    if any(not opset.domain and opset.version < PER_CHANNEL_OPSET for opset in proto.opset_import):
        proto = onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET)
    onnx.save(proto, output)
    quantization.quant_pre_process(output, output, skip_optimization=not optimize, skip_symbolic_shape=True)


def quantize_static(model: Path, feeds: Sequence[Tensors], calibrator: str, folder: Path, **settings: Any) -> Path:
    """The model as quantized by ONNX Runtime. One that an earlier run left in `folder` is reused."""
    digest = f"-{zlib.crc32(repr(settings).encode()):08x}" if settings else ""
    output = folder / f"ort-{calibrator.lower()}{digest}.onnx"
    if output.exists():
        return output
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        bounded_memory(feeds),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        prepared, quantized = Path(scratch, "prepared.onnx"), Path(scratch, "quantized.onnx")
        settings |= {"per_channel": True, "calibrate_method": quantization.CalibrationMethod[calibrator]}
        try:
            preprocess(model, prepared, optimize=True)
            quantization.quantize_static(prepared, quantized, Reader(feeds), **settings)
        except ValueError:  # Its optimizer can make a Gemm whose two-dimensional bias its quantizer cannot handle.
            preprocess(model, prepared, optimize=False)
            quantization.quantize_static(prepared, quantized, Reader(feeds), **settings)
        quantized.rename(output)
    return output
