"""Exports a torch.nn.Module to ONNX, and checks that the file computes what the module does."""

import contextlib
import inspect
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from octile._engine import Engine
from octile._errors import InputError

# 30 dB: far more than float16 or TF32 rounding leaves, and far less than a wrong graph does.
LARGEST_RELATIVE_ERROR = 0.03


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


def write(
    flat: Flat, inputs: Sequence[torch.Tensor], outputs: list[str], file: Path, dynamic: bool, dynamo: bool
) -> None:
    axes = {name: {0: "batch"} if dynamic and x.dim() else {} for name, x in zip(flat.input_names, inputs, strict=True)}
    # BatchNorm is left unfolded, because training and some targets want it.
    options: dict[str, Any] = (
        {"dynamic_shapes": (tuple(axes.values()),), "opset_version": 18, "verbose": False}
        if dynamo
        else {"dynamic_axes": axes, "opset_version": 17, "do_constant_folding": False}
    )
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")  # They warn of what the check will show.
        # An axis of size 1 would be taken for a constant.
        example = doubled(inputs) if dynamic else tuple(inputs)
        torch.onnx.export(
            flat, example, str(file), input_names=flat.input_names, output_names=outputs, dynamo=dynamo, **options
        )


def check(file: Path, inputs: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    actual = Engine(file, device="cpu").run({name: tensor.cpu() for name, tensor in inputs.items()})
    for name, tensor in expected.items():
        if not is_close(actual[name], tensor):
            raise InputError(f"its output '{name}' differs from the module's")


def export(model: torch.nn.Module, example_inputs: Any, file: Path) -> None:
    """The first axis of the inputs is dynamic if it can be, and the others have the example's sizes."""
    name = type(model).__name__
    flat = Flat(model, example_inputs)
    if not flat.input_names:
        raise InputError(f"Cannot export the {name} without example_inputs. Give a tensor, or a tuple or dict of them.")
    inputs = {key: flat.arguments[key] for key in flat.input_names}
    tensors = list(inputs.values())
    with evaluating(flat):
        with torch.no_grad():
            expected = flat.named_outputs(tensors)
            any_batch = takes_any_batch(flat, tensors, list(expected.values()))
        failures = {}
        # The TorchScript exporter comes first: it is quicker, and names each node after its module.
        for dynamic in (True, False) if any_batch else (False,):
            for exporter, dynamo in (("TorchScript", False), ("torch.export", True)):
                try:
                    write(flat, tensors, list(expected), file, dynamic, dynamo)
                    check(file, inputs, expected)
                    return
                except OSError:
                    raise
                except Exception as error:
                    failures[exporter] = str(error).strip().partition("\n")[0].rstrip(".")
    causes = " ".join(f"Through {exporter}: {cause}." for exporter, cause in failures.items())
    raise InputError(f"Cannot export the {name} to ONNX. {causes} Export it yourself, and give the file.")
