"""Keyword arguments as the program's flags."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# The values of these join into one. Any other collection repeats its flag.
SEPARATORS = {"mean": ",", "std": ",", "resize": "x", "letterbox": "x", "crop": "x"}


def check_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = "".join(f" Did you mean '{near}'?" for near in difflib.get_close_matches(name, known, n=1))
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'.{hint}")


def as_text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)


def flag_values(name: str, value: Any) -> list[str]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        if name == "shape":
            return [f"{key}:{'x'.join(map(str, sizes))}" for key, sizes in value.items()]
        return [f"{key}{':' if name == 'state' else '='}{setting}" for key, setting in value.items()]
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [as_text(value)]
    values = list(value)
    if name == "shape" and not all(isinstance(entry, str) for entry in values):
        return ["x".join(map(str, values))]
    texts = [as_text(entry) for entry in values]
    return [SEPARATORS[name].join(texts)] if name in SEPARATORS else texts


def as_flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            flags += [f"{flag}={text}" for text in flag_values(name, value) if text]
    return flags
