"""The keyword arguments of each command's function. Each is the flag of the same name: `keep_float` is `--keep-float`.

docs/commands.md says what they do. True gives a flag that takes no value, and None or False leaves any flag out.
"""

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

File: TypeAlias = str | os.PathLike[str]
# A file, an onnx.ModelProto or a torch.nn.Module. Naming those classes would need their packages.
Model: TypeAlias = File | Any
# A file or folder, an array or a dict of arrays, an iterable of batches, or an object with `get_next`.
Data: TypeAlias = File | Mapping[str, Any] | Iterable[Any] | Any
Texts: TypeAlias = str | Sequence[str]
Size: TypeAlias = int | tuple[int, int] | str
Effort: TypeAlias = Literal["fast", "default", "max"]


class _DeviceOptions(TypedDict, total=False):
    device: str
    threads: int
    operator_library: File | Sequence[File]


class EngineOptions(_DeviceOptions, total=False):
    kernels: str
    float: Literal["fp32", "fp16"]
    strict: bool


class GenerationOptions(TypedDict, total=False):
    """Of `Generator.generate` and `Generator.stream`; docs/generation.md says what they do."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float | None
    seed: int | None
    stop_tokens: Iterable[int] | int | None
    suppressed_tokens: Iterable[int] | None
    suppressed_first_tokens: Iterable[int] | None


class _CommonOptions(_DeviceOptions, total=False):
    example_inputs: Any  # For a torch.nn.Module: a tensor, a tuple of its arguments, or a dict of them by name.
    quiet: bool
    labels: File
    label_offset: int
    samples: int
    seed: int
    shape: Texts | Mapping[str, Sequence[int | str]]
    dim: Texts | Mapping[str, int | str]
    state: Texts
    preprocess: str
    resize: Size
    letterbox: Size
    crop: Size
    filter: Literal["bilinear", "bicubic", "lanczos", "linear"]
    fill: int
    color: Literal["rgb", "bgr", "grey"]
    layout: Literal["nchw", "nhwc"]
    depth: Literal[8, 16]
    divide: float
    mean: float | Sequence[float]
    std: float | Sequence[float]


class RunOptions(_CommonOptions, EngineOptions, total=False):
    batch: int


class _RefinementOptions(TypedDict, total=False):
    effort: Effort
    bits: int | str
    rounding: Literal["auto", "nearest", "gptq", "adaround", "brecq", "qdrop"]
    steps: int
    sparsity: float | Literal["2:4"]
    reestimate_batch_norm: bool
    cache_mb: int


class _MethodOptions(_RefinementOptions, total=False):
    target: str
    calibrator: str
    keep_float: Texts
    override: Texts
    pad_mask: str
    no_fold_batch_norm: bool


class _RecipeOptions(TypedDict, total=False):
    epochs: int
    optimizer: Literal["sgd", "adam"]
    rate: float
    schedule: Literal["cosine", "step", "constant"]
    weight_decay: float
    label_smoothing: float
    flip: bool
    shift: int
    distill: bool
    fixed_scales: bool


class QuantizeOptions(RunOptions, _MethodOptions, total=False):
    eval_data: Data
    config: File
    plan: File
    from_cache: File
    statistics: File
    outputs: Texts
    max_drop: builtins.float
    metric: str
    metric_cmd: str
    tune_for: str
    no_report: bool


class EvaluateOptions(RunOptions, total=False):
    reference: Model
    pad_mask: str


class BenchOptions(RunOptions, total=False):
    seconds: builtins.float
    replay: bool


class InspectOptions(RunOptions, total=False):
    trace: File
    profile: File


class AnalyzeOptions(_CommonOptions, total=False):
    plan: File
    pad_mask: str


class LintOptions(_CommonOptions, EngineOptions, total=False):
    target: str
    fix: bool
    output: File


class BuildOptions(RunOptions, total=False):
    data: Data
    precision: Literal["fp32", "fp16", "int8"]


class TrainOptions(RunOptions, _MethodOptions, _RecipeOptions, total=False):
    val_data: Data
    fresh: bool
    classes: int
    qat: bool


class CompareOptions(RunOptions, _RefinementOptions, _RecipeOptions, total=False):
    output: File
    no_qat: bool
    train_batch: int
