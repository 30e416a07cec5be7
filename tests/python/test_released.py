"""Names that scripts rely on. released.txt may gain lines, and never loses one."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import octile
from octile import options, ort, results

COMMANDS = ["quantize", "eval", "bench", "inspect", "analyze", "lint", "build", "run", "train", "compare", "dipoorlet"]


def parameters(function):
    """With their places, by which a caller may give them."""
    listed = inspect.signature(function).parameters.values()
    return [f"{place}:{each.name}" for place, each in enumerate(listed) if each.kind == each.POSITIONAL_OR_KEYWORD]


def current_names():
    names = {"octile": octile.__all__}
    for command in COMMANDS:
        text = subprocess.check_output([sys.executable, "-m", "octile", command, "--help"], text=True)
        declarations = re.findall(r"^ {1,8}((?:--?[\w-]+,? +)+)", text, re.MULTILINE)
        names[f"command:{command}"] = re.findall(r"--?[\w-]+", " ".join(declarations))
    for name in filter(str.islower, octile.__all__):
        names[f"octile.{name}"] = parameters(getattr(octile, name))
    for name in set(ort.__all__) - {"NodeVerdict"}:
        names[f"octile.ort.{name}"] = ["function", *parameters(getattr(ort, name))]
    for name, member in vars(octile.Engine).items():
        if not name.startswith("_") or name == "__init__":
            names[f"octile.Engine.{name}"] = parameters(member) if callable(member) else ["property"]
    for module in (options, results):
        for name, kind in inspect.getmembers(module, lambda member: hasattr(member, "__required_keys__")):
            if name.startswith("_"):
                continue
            own = kind.__annotations__ if module is results else ["class"]  # Keywords are the flags above.
            names[f"{module.__name__}.{name}"] = list(own)
    return names


def test_every_released_name_is_still_there():
    lines = [line.split() for line in Path(__file__).with_name("released.txt").read_text().splitlines()]
    names = current_names()
    assert lines
    assert [(owner, name) for owner, *released in lines for name in released if name not in names.get(owner, ())] == []
