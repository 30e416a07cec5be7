"""Models in memory, as files."""

import copy
import os
import sys
from pathlib import Path
from typing import Any, TypeGuard

from octile._errors import MachineError
from octile.options import File, Model


def is_path(value: Any) -> TypeGuard[File]:
    return isinstance(value, str | os.PathLike)


def is_instance(value: Any, package: str, name: str) -> bool:
    """Tells without importing the package, since a value can be of its class only if someone has."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def save_proto(model: Any, file: Path) -> None:
    import onnx

    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < 2**30:
        file.write_bytes(model.SerializeToString())
    else:
        # One file holds at most 2 GB, and saving the weights apart takes them out of the model that is saved.
        onnx.save_model(copy.deepcopy(model), file, save_as_external_data=True, location=f"{file.name}.data")


def model_file(model: Model, spare: Path, example_inputs: Any) -> Path:
    """Returns the model's own path, or else writes it to `spare`."""
    if is_path(model):
        return Path(model)
    try:
        if is_instance(model, "onnx", "ModelProto"):
            save_proto(model, spare)
        elif is_instance(model, "torch.nn", "Module"):
            from octile._export import export

            export(model, example_inputs, spare)
        else:
            raise TypeError(f"A model is a path, an onnx.ModelProto or a torch.nn.Module, not {type(model).__name__}.")
    except OSError as error:
        raise MachineError(f"Cannot write '{spare}': {error.strerror}. Free some space, or set TMPDIR.") from error
    return spare
