"""Tests with other makers' tools, each in an environment of its own. `make test-vendors` installs those."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("OCTILE_PROGRAM", ROOT / "build/bin/octile")
EXAMPLE = ROOT / "examples/fashion_mnist"

# Importing a vendor's package takes longer than most jobs, so a sweep does it once, and forks for each command.
SWEEP = """
import json, os, runpy, sys, traceback
name, commands = sys.argv[1], json.load(open("sweep.json"))
runpy.run_path(commands[0][1])
statuses = []
for number, words in enumerate(commands):
    if os.fork():
        statuses.append(os.wait()[1])
        continue
    log = os.open(f"{name}-{number}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.argv = words[1:]
    try:
        runpy.run_path(words[1], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
json.dump(statuses, open("statuses.json", "w"))
"""


class Tool:
    def __init__(self, name):
        self.prefix = ROOT / ".env/vendors" / name
        if not self.prefix.is_dir():
            pytest.skip(f"'make test-vendors' installs {name}")
        # PyTorch needs its environment's C++ library, whatever was imported before it.
        self.environment = os.environ | {
            "PATH": f"{self.prefix}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{ROOT}/.env/python/lib",
            "ORT_DISABLE_TELEMETRY": "1",
        }

    def run(self, line, **variables):
        result = subprocess.run(
            line,
            shell=True,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, f"{line}\n{result.stdout[-6000:]}"
        return result.stdout

    def sweep(self, lines, name="sweep"):
        """Whether each command succeeded, and what it printed."""
        Path("sweep.json").write_text(json.dumps([shlex.split(line, comments=True) for line in lines]))
        self.run(f"python -u -c {shlex.quote(SWEEP)} {name}")
        statuses = json.loads(Path("statuses.json").read_text())
        return [(status == 0, Path(f"{name}-{n}.log").read_text(errors="replace")) for n, status in enumerate(statuses)]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tool():
    return Tool


@pytest.fixture(scope="session")
def octile():
    def run(*arguments):
        result = subprocess.run([PROGRAM, *map(str, arguments), "--json"], capture_output=True, text=True)
        assert result.returncode in (0, 1), result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def quantize(octile):
    def run(model, samples, target, output, *flags):
        flags = ("--target", target, "--device", "cpu", "--threads", 1, "--no-report", *flags)
        return octile("quantize", model, "--data", samples, "-o", output, *flags)

    return run


@pytest.fixture(scope="session")
def exact():
    """Runs a model on each sample of an .npz file, in ONNX Runtime with optimizations off."""

    def run(model, samples):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(model, options)
        with np.load(samples) as arrays:
            ((name, values),) = arrays.items()
        results = zip(*(session.run(None, {name: value[None]}) for value in values), strict=True)
        return {out.name: np.concatenate(runs) for out, runs in zip(session.get_outputs(), results, strict=True)}

    return run


@pytest.fixture(scope="session")
def worst_sqnr():
    def measure(expected, actual):
        def of_one(wanted, got):
            noise = np.square(wanted.astype(np.float64) - got.reshape(wanted.shape)).sum()
            return 10 * np.log10((np.square(wanted, dtype=np.float64).sum() + 1e-9) / (noise + 1e-20))

        return min(of_one(wanted, actual[name]) for name, wanted in expected.items())

    return measure


@pytest.fixture
def fashion():
    """The example's two models, with samples to calibrate on, and in test.npz others."""
    with np.load(EXAMPLE / "test.npz") as arrays:
        np.savez("test.npz", image=arrays["image"][:64].astype(np.float32).reshape(-1, 1, 28, 28))
    return EXAMPLE


@pytest.fixture(scope="session")
def random_graphs(tmp_path_factory):
    """Gives so many float networks, each with samples, and with a twin that is quantized as other tools do it.

    The quick part of the tests takes a tenth of them.
    """

    def write(count):
        count = count // 10 if os.environ.get("OCTILE_QUICK") else count
        folder = tmp_path_factory.mktemp("graphs")
        subprocess.run([ROOT / "build/tests/bin/write_random_graphs", folder, str(count)], check=True)
        for seed in range(1, count + 1):
            model = folder / f"float-{seed}.onnx"
            shape = [size.dim_value for size in onnx.load(model).graph.input[0].type.tensor_type.shape.dim[1:]]
            values = np.random.default_rng(seed).uniform(-1, 1, (40, *shape)).astype(np.float32)
            np.savez(model.with_suffix(".npz"), x=values[:32])
            np.savez(model.with_suffix(".test.npz"), x=values[32:])
        return [folder / f"float-{seed}.onnx" for seed in range(1, count + 1)]

    return write
