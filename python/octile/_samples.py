"""Data in memory, written as the .npz files that the program reads. Only one batch is held at a time."""

import itertools
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octile._arrays import is_array, to_numpy
from octile._errors import InputError, MachineError
from octile._flags import flag_values
from octile._native.lib._engine import Input, model_inputs

Arrays = dict[str, NDArray[Any]]


def are_labels(value: Any) -> bool:
    """Whether it is a class index, or an array, list or range of them."""
    if isinstance(value, list | tuple | range):
        return len(value) > 0 and all(are_labels(each) and np.ndim(each) == 0 for each in value)
    if not is_array(value):
        return isinstance(value, int)
    array = to_numpy(value)
    if array.shape[1:] not in ((), (1,)):
        return False
    return array.dtype.kind in "biu" or (array.dtype.kind == "f" and bool(np.all(array == np.floor(array))))


def is_one_batch(data: Any, inputs: Sequence[str]) -> bool:
    """Whether `data` is all the samples at once, and not something that yields them."""
    if isinstance(data, tuple) and len(data) == len(inputs) + 1:
        # Two samples have the same number of axes, even if the second happens to hold whole numbers.
        alike = is_array(data[0]) and is_array(data[-1]) and to_numpy(data[0]).ndim == to_numpy(data[-1]).ndim == 1
        return are_labels(data[-1]) and not are_labels(data[0]) and not (alike and is_float(data[-1]))
    return isinstance(data, Mapping) or is_array(data)


def is_float(value: Any) -> bool:
    return to_numpy(value).dtype.kind == "f"


def paired(data: tuple[Any, ...], where: str) -> Iterator[tuple[Any, ...]]:
    """The samples of (inputs..., labels) whose inputs are lists, in which shapes may differ."""
    counts = [len(part) for part in data]
    if len(set(counts)) > 1:
        raise InputError(f"Cannot use {where}: its numbers of samples differ, {counts}. Give each list the same.")
    return zip(*(map(to_numpy, part) for part in data), strict=True)


def batches_of(data: Any) -> Iterator[Any]:
    if hasattr(data, "get_next"):
        if hasattr(data, "rewind"):
            data.rewind()
        while batch := data.get_next():
            yield batch
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        # A PyTorch Dataset need not raise IndexError at its end.
        indexed = not isinstance(data, Iterable) and hasattr(data, "__len__")
        yield from (data[index] for index in range(len(data))) if indexed else data
    else:
        raise TypeError(f"Data is a path, arrays, an iterable of them or a data reader, not {type(data).__name__}.")


def named_arrays(batch: Any, inputs: Sequence[str], states: Sequence[str], label_key: str, where: str) -> Arrays:
    """Picks the inputs and the labels, from an array, a dict, or a list of the inputs and then the labels."""
    if isinstance(batch, tuple | list) and batch and (is_array(batch[0]) or isinstance(batch[0], Mapping)):
        first, count = (batch[0], 1) if isinstance(batch[0], Mapping) else (None, len(inputs))
        given = dict(first or zip(inputs, batch, strict=False))
        if len(batch) > count and are_labels(batch[count]):
            given[label_key] = batch[count]
    else:
        given = dict(batch) if isinstance(batch, Mapping) else {inputs[0]: batch}
    if label_key not in given and "label" in given:
        given[label_key] = given.pop("label")
    others = [name for name in given if name != label_key and is_array(given[name])]
    if len(inputs) == 1 and inputs[0] not in given and len(others) == 1:
        given[inputs[0]] = given[others[0]]

    arrays = {}
    for name in (*inputs, *(state for state in states if state in given)):
        if name not in given:
            raise InputError(f"Cannot use {where}: it has {list(given)}, but no '{name}'. Give each of {list(inputs)}.")
        arrays[name] = to_numpy(given[name])
        if arrays[name].dtype == object and all(isinstance(each, str) for each in arrays[name].flat):
            arrays[name] = arrays[name].astype(str)
        if arrays[name].dtype.kind not in "biufUS":
            raise InputError(
                f"Cannot use {where}: its '{name}' is not an array of numbers or text. Give arrays or tensors."
            )
    if label_key in given and label_key not in inputs and are_labels(to_numpy(given[label_key])):
        arrays[label_key] = to_numpy(given[label_key]).reshape(-1)
    return arrays


def sample_axis(array: NDArray[Any], declared: Input) -> int | None:
    """The axis along which `array` holds samples, or None if it is a single feed."""
    wanted, axis = declared.spec.shape, declared.batch_axis
    if axis < 0 or array.ndim == 0:
        return None
    is_bytes = array.dtype == np.uint8
    if is_bytes and array.ndim == len(wanted) == 2 and wanted[1] not in (-1, array.shape[1]):
        return None  # A grey image for a flat input.
    if array.ndim == len(wanted) or not declared.spec.has_rank:
        # A model that fixes its first axis may have time there, so what fits it stays whole.
        return None if wanted and wanted[axis] == array.shape[axis] else axis
    row = [size for index, size in enumerate(wanted) if index != axis]
    fits_row = array.ndim == len(row) and all(size in (-1, have) for size, have in zip(row, array.shape, strict=True))
    is_image = is_bytes and array.ndim == 3 and (array.shape[2] in (1, 3, 4) or (array.shape[0] == 3 and 3 in row))
    are_flat_rows = is_bytes and array.ndim == 2 and array.shape[1] == math.prod(row)
    return None if fits_row or is_image or (array.ndim < len(row) and not are_flat_rows) else 0


def split(arrays: Arrays, inputs: Sequence[Input], label_key: str, where: str) -> Iterator[Arrays]:
    """Yields each sample of a batch, so that no count, choice or statistic depends on the size of batches."""
    axes = {each.spec.name: sample_axis(arrays[each.spec.name], each) for each in inputs}
    axes.setdefault(label_key, 0 if any(axis is not None for axis in axes.values()) else None)
    rows = {name: arrays[name].shape[axis] for name, axis in axes.items() if axis is not None and name in arrays}
    count = max(rows.values(), default=1) if all(rows.values()) else 0
    # An input with one row is shared by all samples.
    if any(size != count and (size != 1 or name == label_key) for name, size in rows.items()):
        raise InputError(f"Cannot use {where}: its numbers of samples differ, {rows}. Give each array the same.")
    for index in range(count):
        yield arrays | {name: arrays[name].take([index % size], axes[name]) for name, size in rows.items()}


def write_npz(file: Path, arrays: Arrays) -> None:
    """Unlike np.savez, it takes any names, and equal arrays give equal bytes."""
    try:
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array)
    except OSError as error:
        raise MachineError(f"Cannot write '{file}': {error.strerror}. Free some space, or set TMPDIR.") from error


def names_in(data: Any) -> tuple[list[str], int, Any]:
    """The first item's names, which may be those of inputs with a default; its number of arrays; and `data` unread."""
    first = data
    if not isinstance(data, Mapping | tuple) and not is_array(data):
        batches = batches_of(data)
        start = list(itertools.islice(batches, 1))
        first, data = next(iter(start), None), itertools.chain(start, batches)
    count = sum(not np.isscalar(part) for part in first) if isinstance(first, tuple | list) else 1
    while isinstance(first, tuple | list) and first:
        first = first[0]
    return ([str(name) for name in first], len(first), data) if isinstance(first, Mapping) else ([], count, data)


def write_samples(data: Any, model: Path, folder: Path, options: Mapping[str, Any], limit: int | None) -> Path:
    """Writes `data`, or the first `limit` samples that it yields, and returns the path to give to the program."""
    links = flag_values("state", options.get("state") or [])
    offered, parts, data = names_in(data)
    declared = model_inputs(model, offered, None if links else parts)
    states = [each.spec.name for each in declared if any(link.endswith(f":{each.spec.name}") for link in links)]
    inputs = [each for each in declared if each.spec.name not in states]
    names = [each.spec.name for each in inputs]
    if not names:
        raise InputError(f"Cannot use the {folder.name}: the model has no inputs.")
    labels = options.get("labels")
    label_key = labels if isinstance(labels, str) and not Path(labels).is_file() else "labels"

    if is_one_batch(data, names) and isinstance(data, tuple) and isinstance(data[0], list):
        data = paired(data, f"the {folder.name}")
    elif is_one_batch(data, names):
        file = folder.with_suffix(".npz")
        write_npz(file, named_arrays(data, names, states, label_key, f"the {folder.name}"))
        return file

    def samples() -> Iterator[Arrays]:
        for index, batch in enumerate(batches_of(data)):
            where = f"item {index} of the {folder.name}"
            arrays = named_arrays(batch, names, states, label_key, where)
            # The rows of a stream's step are not steps of their own.
            yield from [arrays] if states else split(arrays, inputs, label_key, where)

    folder.mkdir()
    for index, sample in enumerate(itertools.islice(samples(), limit)):
        write_npz(folder / f"{index}.npz", sample)
    if not any(folder.iterdir()):
        raise InputError(f"Cannot use the {folder.name}: it yields nothing. If it was used up, make it again.")
    return folder
