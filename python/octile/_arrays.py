"""Arrays of any framework."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octile._errors import InputError
from octile._models import is_instance

DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.


def is_torch(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def is_on_gpu(value: Any) -> bool:
    if is_torch(value):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in DLPACK_CUDA


def to_numpy(value: Any) -> NDArray[Any]:
    """Shares the elements where it can. The result is contiguous and in this machine's byte order."""
    if is_torch(value):
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    elif is_on_gpu(value):
        value = np.from_dlpack(value, device="cpu")
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = np.from_dlpack(value)
    array = np.asarray(value)
    return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")


def by_name(values: Any, names: Sequence[str], role: str) -> dict[str, Any]:
    """Takes a dict, a list or tuple in the order of `names`, or one array."""
    if isinstance(values, Mapping):
        return dict(values)
    listed = list(values) if isinstance(values, tuple | list) else [values]
    if len(listed) != len(names):
        raise InputError(f"The model's {role} are {names}, but {len(listed)} were given. Give an array for each.")
    return dict(zip(names, listed, strict=True))
