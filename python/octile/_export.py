"""Exports a torch.nn.Module to ONNX, and checks that the file computes what the module does."""

import contextlib
import inspect
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from octile._engine import Engine
from octile._errors import InputError

# 30 dB: far more than float16 or TF32 rounding leaves, and far less than a wrong graph does.
LARGEST_RELATIVE_ERROR = 0.03


class Example(NamedTuple):
    inputs: Sequence[torch.Tensor]
    outputs: Mapping[str, torch.Tensor]


class Form(NamedTuple):
    """A choice of dynamic axes for each input, the inputs to trace, and what the export must then reproduce."""

    axes: list[dict[int, str]]
    traced: Sequence[torch.Tensor]
    checks: list[Example]


class Flat(torch.nn.Module):
    """The module with positional tensors for inputs and a tuple of tensors for outputs, which both exporters take."""

    def __init__(self, model: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.model = model
        self.by_name = isinstance(example, Mapping)
        if self.by_name:
            self.arguments = dict(example)
        else:
            values = example if isinstance(example, tuple | list) else [example]
            self.arguments = dict(zip(parameter_names(model, len(values)), values, strict=True))
        self.input_names = [name for name, value in self.arguments.items() if isinstance(value, torch.Tensor)]

    def named_outputs(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        arguments = self.arguments | dict(zip(self.input_names, inputs, strict=True))
        return flattened(self.model(**arguments) if self.by_name else self.model(*arguments.values()), "output")

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(inputs).values())


def parameter_names(model: torch.nn.Module, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript's methods have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]


def flattened(value: Any, name: str) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, Mapping):
        parts = {str(key) if name == "output" else f"{name}_{key}": part for key, part in value.items()}
    elif isinstance(value, tuple | list):
        parts = {f"{name}_{index}": part for index, part in enumerate(value)}
    else:
        return {}
    return {key: tensor for part_name, part in parts.items() for key, tensor in flattened(part, part_name).items()}


def is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = (tensor.detach().cpu().double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= LARGEST_RELATIVE_ERROR * expected.norm() + 1e-6)


def doubled(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.cat([tensor, tensor]) if tensor.dim() else tensor for tensor in tensors)


def takes_any_batch(flat: Flat, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
    """Whether the first axis holds samples. It does not if it is time, or if the module fixes its size."""
    try:
        results = flat(*doubled(inputs))
    except Exception:
        return False
    if len(results) != len(outputs):
        return False
    return all(
        # An LSTM's last state has its samples on the second axis.
        is_close(result, output)
        or any(is_close(result, torch.cat([output, output], axis)) for axis in range(output.dim()))
        for result, output in zip(results, outputs, strict=True)
    ) and any(result.shape != output.shape for result, output in zip(results, outputs, strict=True))


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def shortened(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """The inputs with one token fewer, or None if there is no matrix of integers that could hold tokens."""
    length = next((x.shape[1] for x in inputs if x.dim() == 2 and not x.is_floating_point()), 0)
    return [x[:, :-1] if x.dim() > 1 and x.shape[1] == length else x for x in inputs] if length > 2 else None


def forms_to_try(flat: Flat, inputs: Sequence[torch.Tensor]) -> list[Form]:
    """The most dynamic first."""
    example = Example(inputs, flat.named_outputs(inputs))
    forms = [Form([{} for _ in inputs], inputs, [example])]
    if not takes_any_batch(flat, inputs, list(example.outputs.values())):
        return forms
    # Traced at another batch than it is checked at, and not at 1, which would be taken for a constant.
    batched = Form([{0: "batch"} if x.dim() else {} for x in inputs], doubled(inputs), [example])
    forms.insert(0, batched)
    if shorter := shortened(inputs):
        axes = [
            named | {1: "sequence"} if cut.shape != x.shape else named
            for named, cut, x in zip(batched.axes, shorter, inputs, strict=True)
        ]
        with contextlib.suppress(Exception):  # The module takes only one length.
            forms.insert(0, Form(axes, batched.traced, [example, Example(shorter, flat.named_outputs(shorter))]))
    return forms


def write(flat: Flat, form: Form, file: Path, dynamo: bool) -> None:
    # BatchNorm is left unfolded, because training and some targets want it.
    options: dict[str, Any] = (
        {"dynamic_shapes": (tuple(form.axes),), "opset_version": 18, "verbose": False}
        if dynamo
        else {
            "dynamic_axes": dict(zip(flat.input_names, form.axes, strict=True)),
            "opset_version": 17,
            "do_constant_folding": False,
        }
    )
    names: dict[str, Any] = {"input_names": flat.input_names, "output_names": list(form.checks[0].outputs)}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")  # They warn of what the check will show.
        torch.onnx.export(flat, tuple(form.traced), str(file), dynamo=dynamo, **names, **options)


def check(flat: Flat, form: Form, file: Path) -> None:
    engine = Engine(file, device="cpu")
    for example in form.checks:
        actual = engine.run({name: x.cpu() for name, x in zip(flat.input_names, example.inputs, strict=True)})
        for name, expected in example.outputs.items():
            if not is_close(actual[name], expected):
                raise InputError(f"its output '{name}' differs from the module's")


def export(model: torch.nn.Module, example_inputs: Any, file: Path) -> None:
    """The batch and the number of tokens are dynamic if they can be. Other axes have the example's sizes."""
    name = type(model).__name__
    flat = Flat(model, example_inputs)
    if not flat.input_names:
        raise InputError(f"Cannot export the {name} without example_inputs. Give a tensor, or a tuple or dict of them.")
    failures = {}
    with evaluating(flat):
        with torch.no_grad():
            forms = forms_to_try(flat, [flat.arguments[key] for key in flat.input_names])
        # The TorchScript exporter comes first: it is quicker, and names each node after its module.
        for form, exporter in itertools.product(forms, ("TorchScript", "torch.export")):
            try:
                write(flat, form, file, dynamo=exporter == "torch.export")
                check(flat, form, file)
                return
            except OSError:
                raise
            except Exception as error:
                failures[exporter] = str(error).strip().partition("\n")[0].rstrip(".")
    causes = " ".join(f"Through {exporter}: {cause}." for exporter, cause in failures.items())
    raise InputError(f"Cannot export the {name} to ONNX. {causes} Export it yourself, and give the file.")
