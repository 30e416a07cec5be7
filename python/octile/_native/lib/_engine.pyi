# The extension module, from python/extension/module.cpp.

import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

class FloatPrecision(enum.Enum):
    auto = ...
    fp32 = ...
    fp16 = ...

class Spec:
    name: str
    type: str
    has_rank: bool
    shape: list[int]
    dim_names: list[str]

class Input:
    spec: Spec
    batch_axis: int

class Session:
    inputs: list[Spec]
    outputs: list[Spec]
    device: str
    def new_context(self) -> Session: ...
    def save(self, file: Path, /) -> None: ...
    def output_shapes(self, input_shapes: Mapping[str, Sequence[int]], /) -> dict[str, list[int]] | None: ...
    def run(self, inputs: Mapping[str, Any], /) -> dict[str, NDArray[Any]]: ...
    def enqueue(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int, /) -> None: ...
    def allocate(self, spec: Spec, shape: Sequence[int], /) -> Any: ...
    def upload(self, array: NDArray[Any], /) -> Any: ...
    def download(self, name: str, array: Any, /) -> NDArray[Any]: ...
    def wait(self) -> None: ...

class EngineOptions: ...

class GenerationOptions:
    def __init__(
        self,
        max_new_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
        stop_tokens: Sequence[int] | None,
        suppressed_tokens: Sequence[int] | None,
        suppressed_first_tokens: Sequence[int] | None,
        /,
    ) -> None: ...

class NewToken:
    sequence: int
    token: int

class Generator:
    device: str
    context: int
    source: Spec | None
    def start(self, tokens: Sequence[Sequence[int]], sources: Sequence[Any], options: GenerationOptions, /) -> None: ...
    def next(self) -> NewToken | None: ...

def engine_options(
    device: str,
    threads: int,
    kernels: str,
    float_precision: FloatPrecision,
    strict: bool,
    operator_libraries: Sequence[Path],
    /,
) -> EngineOptions: ...
def open(file: Path, options: EngineOptions, /) -> Session: ...
def open_generator(model: Path, options: EngineOptions, context: int, cache_bits: int, /) -> Generator: ...
def model_inputs(file: Path, fed: Sequence[str], arrays: int | None, /) -> list[Input]: ...
def fits_in_place(array: Any, /) -> bool: ...
def shape_of(array: Any, /) -> list[int]: ...
