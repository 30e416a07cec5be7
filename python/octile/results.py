"""What each command's function returns: the command's JSON, as a dict. docs/commands.md explains the keys."""

from typing import NotRequired, TypedDict


class Distance(TypedDict):
    cosine: float
    sqnr_db: float


class Evaluation(TypedDict):
    samples: int
    top1: float | None
    top5: float | None
    reference_top1: float | None
    reference_top5: float | None
    top1_difference: float | None
    top1_difference_interval: list[float] | None
    agreement: float | None
    outputs: dict[str, Distance]


class OutputQuality(Distance):
    worst_slice: str
    worst_slice_sqnr_db: float | None
    collapsed: bool
    sqnr_interval: list[float]


class TaskResult(TypedDict):
    kind: str
    output: str
    count: int
    agreement: float
    clear_changes: int
    score_drift: float
    kl_divergence: float
    perplexity: float
    float_perplexity: float
    summary: str


class FloatLayer(TypedDict):
    name: str
    reason: str


class Budget(TypedDict):
    met: bool
    metric: str
    max_drop: float
    drop: float
    samples: int
    evaluations: int
    summary: str


class Tuning(TypedDict):
    device: str
    float_engine: str
    float_ms: float
    int8_ms: float
    chosen_ms: float
    flags: str
    summary: str


class Quantization(TypedDict):
    passed: bool
    samples: int
    int8_mac_share: float
    outputs: dict[str, OutputQuality]
    tasks: list[TaskResult]
    check_samples: int
    checked_on: str
    evaluation: Evaluation | None
    budget: Budget | None
    tuning: Tuning | None
    int8_layers: int
    weights_only: bool
    float8: bool
    wide_layers: list[FloatLayer]
    float_layers: list[FloatLayer]
    float_bytes: int
    quantized_bytes: int
    files: list[str]
    notes: list[str]
    next_steps: list[str]
    warnings: list[str]


class Pass(TypedDict):
    median_ms: float
    p99_ms: float
    samples_per_s: float
    runs: int


class Timing(Pass):
    """A replay has `first_pass` and `shapes` in place of the last three."""

    memory_mb: float
    device: str
    first_pass: NotRequired[Pass]
    shapes: NotRequired[int]
    transfer_ms: NotRequired[float]
    batch: NotRequired[int]
    inputs: NotRequired[dict[str, list[int]]]


class Layer(TypedDict):
    name: str
    nodes: list[str]
    kernel: str
    input_precision: str
    precision: str
    output_precision: str
    layout: str
    ms: float | None
    multiply_adds: int
    bytes: int
    roofline_share: float | None
    bound: str | None
    conversion: bool
    fallback: bool
    reason: str


class Roofline(TypedDict):
    bytes_per_ms: float
    multiply_adds_per_ms: dict[str, float]


class Fallback(TypedDict):
    first_layer: int
    layers: int
    ms: float


class Inspection(TypedDict):
    fallbacks: list[Fallback]
    int8_mac_share: float
    device: str
    inputs: dict[str, list[int]]
    roofline: Roofline | None
    layers: list[Layer]


class LayerAnalysis(TypedDict):
    name: str
    op: str
    own_sqnr_db: float
    total_sqnr_db: float
    weights_sqnr_db: float
    own_cosine: float
    total_cosine: float
    output_sqnr_db: float | None
    error_share: float | None
    clipped_share: float
    outlier_channels: list[int]
    cause: str
    remedy: str


class Analysis(TypedDict):
    samples: int
    effect_samples: int
    layers: list[LayerAnalysis]
    notes: list[str]


class Finding(TypedDict):
    rule: str
    severity: str
    node: str
    message: str


class Repair(TypedDict):
    file: str
    findings: list[Finding]
    kept_grids: int
    converted_grids: int
    calibrated_grids: int
    distance: Evaluation | None


class Lint(TypedDict):
    target: str
    findings: list[Finding]
    fix: NotRequired[Repair]


class Build(TypedDict):
    file: str
    device: str
    precision: str
    tuned_for: list[dict[str, list[int]]]


class Run(TypedDict):
    file: str
    samples: int
    arrays: dict[str, list[int]]


class Epoch(TypedDict):
    training_loss: float | None
    validation_loss: float
    validation_top1: float | None


class Training(TypedDict):
    file: str
    device: str
    samples: int
    validation_samples: int
    epochs: list[Epoch]
    best_epoch: int
    resumed_steps: int
    quantized: Quantization | None


class ComparedModel(TypedDict):
    method: str
    folds_batch_norm: bool | None
    file: str
    evaluation: Evaluation
    batch: int
    median_ms: float
    samples_per_s: float
    memory_mb: float


class Comparison(TypedDict):
    device: str
    models: list[ComparedModel]
    notes: list[str]
