"""Runs a model in this process."""

import contextlib
import importlib
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

from octile._arrays import by_name, is_on_gpu, is_torch, to_numpy
from octile._errors import InputError
from octile._flags import check_keywords, flag_values
from octile._models import is_path, model_file
from octile._native.lib import _engine as native
from octile._scratch import scratch_folder
from octile.options import EngineOptions, File, Model

DLPACK_DEFAULT_STREAM = 1


class TensorSpec(NamedTuple):
    """What a model declares about an input or an output."""

    name: str
    dtype: str
    # A dynamic dimension is its name, or None if it has none. The shape is None if even the rank is unknown.
    shape: tuple[int | str | None, ...] | None


def public_spec(spec: native.Spec) -> TensorSpec:
    names = spec.dim_names or [""] * len(spec.shape)
    shape = tuple(size if size >= 0 else name or None for size, name in zip(spec.shape, names, strict=True))
    return TensorSpec(spec.name, spec.type, shape if spec.has_rank else None)


def native_options(caller: str, options: EngineOptions) -> native.EngineOptions:
    check_keywords(caller, options, EngineOptions.__annotations__)
    precision = options.get("float") or "auto"
    if precision not in native.FloatPrecision.__members__:
        raise InputError(f"Cannot use '{precision}' for float: give fp32 or fp16.")
    return native.engine_options(
        str(options.get("device") or "auto"),
        options.get("threads") or 0,
        options.get("kernels") or "auto",
        native.FloatPrecision[precision],
        bool(options.get("strict")),
        [Path(file) for file in flag_values("operator_library", options.get("operator_library") or [])],
    )


def in_framework_of(example: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Hands DLPack arrays to the library that `example` is from, if that can be told."""
    if hasattr(example, "__array_namespace__"):
        library = example.__array_namespace__()
    else:
        library = importlib.import_module(type(example).__module__.partition(".")[0])
    take = getattr(library, "from_dlpack", lambda array: array)
    return {name: take(array) for name, array in arrays.items()}


class Engine:
    """A model that is ready to run: ONNX, float or quantized by any tool, or an engine file.

    It compiles itself on the first run, for any shape. Calls release the GIL, and those on one engine take turns;
    `new_context` gives a thread its own.
    """

    def __init__(self, model: Model, *, example_inputs: Any = None, **options: Unpack[EngineOptions]) -> None:
        checked = native_options("Engine", options)
        with contextlib.nullcontext(Path()) if is_path(model) else scratch_folder() as scratch:
            session = native.open(model_file(model, scratch / "model.onnx", example_inputs), checked)
        self._adopt(session)

    def _adopt(self, session: native.Session) -> None:
        self._session = session
        self._device = session.device
        self._inputs = {spec.name: spec for spec in session.inputs}
        self._outputs = {spec.name: spec for spec in session.outputs}
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._busy_stream: Any = None  # The PyTorch stream on which the working memory may still be in use.

    def _turn(self) -> threading.Lock:
        if os.getpid() != self._process:
            raise InputError("Cannot use an Engine after a fork, which leaves its threads behind. Open another here.")
        return self._lock

    @property
    def inputs(self) -> list[TensorSpec]:
        return [public_spec(spec) for spec in self._inputs.values()]

    @property
    def outputs(self) -> list[TensorSpec]:
        return [public_spec(spec) for spec in self._outputs.values()]

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._device

    def run(self, inputs: Any) -> dict[str, Any]:
        """Takes one array, a list in the order of `self.inputs` or a dict, and returns every output by name.

        PyTorch's tensors give PyTorch's, and other arrays in host memory give NumPy's. CUDA arrays are read where they
        are, and give CUDA arrays of their library. With PyTorch the work is queued on its current stream.
        """
        feed = by_name(inputs, list(self._inputs), "inputs")
        # Tokenizers return more than a model takes. The elements of the sequence x are x[0], x[1] and so on.
        feed = {
            name: value for name, value in feed.items() if {name, name.rpartition("[")[0]} & self._inputs.keys()
        } or feed
        on_gpu = [value for value in feed.values() if is_on_gpu(value)]
        with self._turn():
            if on_gpu and self._device != "cpu" and not is_torch(on_gpu[0]):
                outputs = in_framework_of(on_gpu[0], self._run_dlpack(feed))
            elif tensors := [value for value in (*on_gpu, *feed.values()) if is_torch(value)]:
                outputs = self._run_torch(feed, tensors[0].device)
            else:
                outputs = self._run_on_host(feed)
        return {name: outputs[name] for name in self._outputs if name in outputs} | outputs

    def enqueue(self, inputs: Any, outputs: Any, stream: int = 0) -> None:
        """Runs from and into DLPack arrays on the engine's device, which are contiguous and aligned to 16 bytes.

        On a GPU it queues the work on `stream`, the address of a CUDA stream, and returns at once. Keep one engine's
        calls on one stream, and the arrays alive until they are done.
        """
        sources = by_name(inputs, list(self._inputs), "inputs")
        destinations = by_name(outputs, list(self._outputs), "outputs")
        with self._turn():
            self._finish()
            self._session.enqueue(sources, destinations, stream)

    def output_shapes(self, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]] | None:
        """Compiles for these shapes, and returns those that `enqueue` needs; None if a part runs in ONNX Runtime."""
        with self._turn():
            shapes = self._session.output_shapes({name: list(shape) for name, shape in input_shapes.items()})
        return None if shapes is None else {name: tuple(shapes[name]) for name in self._outputs}

    def new_context(self) -> Self:
        """Returns another engine over the same packed weights and kernel choices, with working memory of its own."""
        context = object.__new__(type(self))
        with self._turn():
            context._adopt(self._session.new_context())
        return context

    def save(self, file: File) -> None:
        """Writes an engine file with the kernel choices made so far."""
        with self._turn():
            self._session.save(Path(file))

    def _finish(self) -> None:
        if self._busy_stream is not None:
            self._busy_stream.synchronize()
            self._busy_stream = None

    def _run_on_host(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {name: to_numpy(value) for name, value in feed.items()}
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf" or array.itemsize > 8:
                raise InputError(f"Cannot use '{name}': it holds {array.dtype}, not numbers. Give an array or tensor.")
        self._finish()
        return self._session.run(arrays)

    def _run_torch(self, feed: Mapping[str, Any], device: Any) -> dict[str, Any]:
        import torch

        shapes = None
        if device.type == "cuda" and self._device != "cpu":
            tensors = {
                name: value.detach() if is_torch(value) and value.is_cuda else torch.as_tensor(value, device=device)
                for name, value in feed.items()
            }
            shapes = self._session.output_shapes({name: list(tensor.shape) for name, tensor in tensors.items()})
        if shapes is None:
            return {name: torch.from_numpy(array).to(device) for name, array in self._run_on_host(feed).items()}

        for name, tensor in tensors.items():
            # Asking PyTorch saves the DLPack export that `native.fits_in_place` would need in every call.
            if not tensor.is_contiguous() or tensor.data_ptr() % 16:
                tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        outputs = {
            name: torch.empty(shape, dtype=getattr(torch, self._outputs[name].type), device=device)
            for name, shape in shapes.items()
        }
        stream = torch.cuda.current_stream(device)
        # A capture may not wait for work outside it, and PyTorch has finished that work before it begins one.
        if self._busy_stream not in (None, stream) and not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(self._busy_stream)
        self._session.enqueue(tensors, outputs, stream.cuda_stream)
        self._busy_stream = stream
        return outputs

    def _run_dlpack(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """DLPack does not tell which stream will read the results, so this waits for them."""
        self._finish()
        arrays = {}
        for name, value in feed.items():
            usable = is_on_gpu(value) and native.fits_in_place(value)
            # Naming the stream has the array's library finish writing it before that stream goes on.
            arrays[name] = value if usable else self._session.upload(to_numpy(value))
            if usable:
                value.__dlpack__(stream=DLPACK_DEFAULT_STREAM)
        shapes = self._session.output_shapes({name: native.shape_of(array) for name, array in arrays.items()})
        if shapes is None:
            results = self._session.run({name: self._session.download(name, array) for name, array in arrays.items()})
            return {name: self._session.upload(result) for name, result in results.items()}
        outputs = {name: self._session.allocate(self._outputs[name], shape) for name, shape in shapes.items()}
        self._session.enqueue(arrays, outputs, 0)
        self._session.wait()
        return outputs
