"""Holds the manual's flags, JSON keys and environment variables to the program's."""

import json
import re
import shlex
import subprocess

import pytest
from manual import PAGES, ROOT

FLAG = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*")
REFERENCE = PAGES[ROOT / "docs" / "commands.md"]
# Between them, these fill every optional part of each command's JSON.
JSON_COMMANDS = [
    "quantize model.onnx --data images --preprocess unit --eval-data val.txt --max-drop 1 --tune-for cpu -o q.onnx",
    "eval int8.onnx --data val.txt --reference model.onnx",
    "bench int8.onnx --seconds 0.1",
    "bench int8.onnx --seconds 0.1 --replay --data samples.npz",
    "inspect int8.onnx",
    "analyze model.onnx int8.onnx --data images",
    "lint other.onnx --target tensorrt --fix --data samples.npz -o fixed.onnx",
    "build int8.onnx -o int8.engine",
    "run int8.onnx --data images -o outputs.npz",
    "train model.onnx --data samples.npz --epochs 1 -o trained.onnx",
]
# Keys that the model or the device chooses.
NAMES_IN_JSON = {"x", "logits", "int8", "fp16", "fp32"}


@pytest.fixture(scope="module")
def flags(program):
    """The flags that each command's help lists."""

    def help_of(*command):
        return subprocess.run([program, *command, "--help"], capture_output=True, text=True, check=True).stdout

    commands = re.findall(r"(?m)^  (\w+)  +[A-Z]", help_of())
    assert "quantize" in commands
    names = re.compile(r"(?m)^ {2,6}(-[\w-]+(?:, -[\w-]+)*)")
    return {command: set(FLAG.findall(" ".join(names.findall(help_of(command))))) for command in commands}


def reference_spans(without=None):
    return " ".join(span for section, spans in REFERENCE.sections.items() if section != without for span in spans)


def calls_in(script, commands):
    """The command and the arguments of each call of the program, or of the examples' `step`, in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if call := re.search(rf"""(?:\boctile[ .]|^step "[^"]*" )({"|".join(commands)})\b([^|&;]*)""", line):
            yield call[1], shlex.split(call[2], comments=True)


def unknown_flags(script, flags):
    return [
        f"{command} {argument}"
        for command, arguments in calls_in(script, flags)
        for argument in arguments
        if FLAG.fullmatch(argument) and argument not in flags[command]
    ]


def keys_of(value):
    if isinstance(value, dict):
        return set(value) | keys_of(list(value.values()))
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def test_a_wrong_flag_would_be_noticed(flags):
    script = 'srun -n 2 octile eval m.onnx \\\n --data d --fresh  # --other\nstep "Title" bench m.onnx -o x'
    assert unknown_flags(script, flags) == ["eval --fresh", "bench -o"]


def test_every_flag_in_the_help_is_documented(flags):
    """Dipoorlet's flags count for no other command."""
    common = set(FLAG.findall(reference_spans(without="dipoorlet")))
    documented = dict.fromkeys(flags, common) | {"dipoorlet": set(FLAG.findall(reference_spans()))}
    assert not {command: missing for command in flags if (missing := flags[command] - documented[command])}


@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_every_flag_on_the_page_exists(page, flags):
    """A code span that starts with a flag or a command is about Octile. Other tools' flags follow their names."""
    anywhere = set().union(*flags.values(), {"--version"})
    unknown = [flag for block in page.blocks if block.language == "sh" for flag in unknown_flags(block.text, flags)]
    for span in page.spans:
        first = span.removeprefix("octile ").split(" ")[0]
        if first in flags or FLAG.match(first):
            unknown += set(FLAG.findall(span)) - flags.get(first, anywhere)
    assert not unknown


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*/*.sh")), ids=lambda file: str(file.relative_to(ROOT)))
def test_every_flag_in_the_script_exists(script, flags):
    assert not unknown_flags(script.read_text(encoding="utf-8"), flags)


@pytest.mark.parametrize("command", JSON_COMMANDS, ids=lambda command: command.split()[0])
def test_every_json_key_is_documented(command, run):
    keys = keys_of(json.loads(run("octile", *command.split(), "--json")))
    assert keys
    assert not keys - NAMES_IN_JSON - set(re.findall(r"\w+", reference_spans(without="dipoorlet")))


def test_every_environment_variable_is_documented():
    sources = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("src/**/*.cpp"))
    variables = set(re.findall(r'"(OCTILE_[A-Z_]+)[="]', sources))
    assert variables
    assert not variables - set(re.findall(r"\w+", reference_spans()))
