"""Launchers, children and forks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import octile
import pytest

QUICK = {"effort": "fast", "device": "cpu", "quiet": True, "no_report": True}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=3 WORLD_SIZE=4",
        "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
        "RANK=chief WORLD_SIZE=many",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
        "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=localhost",
        "OCTILE_LAUNCHER=auto PMI_RANK=1 PMI_SIZE=2",  # This Python has no mpi4py through which they could meet.
    ],
)
def test_every_process_of_a_launcher_writes_its_model(model, images, variables):
    np.save("data.npy", images)
    words = [
        sys.executable,
        "-m",
        "octile",
        "quantize",
        model,
        "--data",
        "data.npy",
        "-o",
        "q.onnx",
        "--effort",
        "fast",
    ]
    subprocess.run(words, env=os.environ | dict(pair.split("=") for pair in variables.split()), check=True)
    assert Path("q.onnx").exists()


def test_closed_descriptors_do_not_send_messages_into_the_model(model, images):
    np.save("data.npy", images)
    line = '"$0" -m octile quantize "$1" --data data.npy --eval-data data.npy --effort fast -o '
    subprocess.run(["sh", "-c", f"{line} open.onnx && {line} closed.onnx <&- 2>&-", sys.executable, model], check=True)
    assert Path("closed.onnx").read_bytes() == Path("open.onnx").read_bytes()


def test_failures_show_in_a_script_that_ignores_its_children(model, images):
    earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(octile.Error, match="missing"):
            octile.bench("missing.onnx")
        with pytest.raises(octile.QualityError):
            octile.quantize(model, images, "q.onnx", keep_float="*", **QUICK)
        with pytest.raises(octile.Error, match="status 4"):
            octile.quantize(model, images, "q.onnx", max_drop=1, metric_cmd="echo 1; exit 4", **QUICK)
    finally:
        signal.signal(signal.SIGCHLD, earlier)


@pytest.mark.parametrize("victim", ["script", "job"])
def test_a_kill_ends_the_job_and_its_metric_and_leaves_no_copies(model, tmp_path, victim):
    script = f"""
import numpy, octile
octile.quantize({str(model)!r}, numpy.random.default_rng(0).random((40, 1, 28, 28)), "q.onnx", effort="fast",
                max_drop=1, metric_cmd="sleep 600 & echo $PPID $$ $! > new; mv new started; wait; echo")
"""
    Path("temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    ) as run:
        wait_until(Path("started").exists)
        processes = [int(word) for word in Path("started").read_text().split()]
        assert list(Path("temporary").glob("octile-*/data.npz"))
        assert list(Path().glob("*candidate*"))
        os.kill(run.pid if victim == "script" else processes[0], signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, processes)))
    wait_until(lambda: not [*Path("temporary").glob("octile-*"), *Path().glob("*.onnx")])


@pytest.mark.parametrize(
    "command",
    [
        "test -f {model}",
        "test -f '{model}'",
        'test -n "$(ls "{model}")"',
        'sh -c "test -f {model}"',
        f"""{sys.executable} -c "open('{{model}}')" """,
        'f() { test -f "$1" && echo 1; }; f',
    ],
)
def test_a_metric_gets_the_model_however_it_quotes_it(model, images, command):
    folder = Path('it\'s a "$(touch ran)" `touch ran`')
    folder.mkdir()
    command += " && echo 1" if "{model}" in command else ""
    assert octile.quantize(model, images, folder / "a; touch ran.onnx", max_drop=1, metric_cmd=command, **QUICK)[
        "passed"
    ]
    assert not list(Path().glob("ran*"))


def test_a_forked_worker_can_drop_engines_and_their_contexts(model, quantized):
    script = """
import gc, os, signal, sys, numpy, octile
x = numpy.ones((64, 1, 28, 28), numpy.float32)
def opened():
    engines = [octile.Engine(file, threads=3, device="cpu") for file in sys.argv[1:]]
    engines += [engine.new_context() for engine in engines]
    return engines, [engine.run(x) for engine in engines]
inherited, before = opened()
if os.fork() == 0:
    signal.alarm(60)
    own, _ = opened()
    del inherited
    gc.collect()
    numpy.testing.assert_equal([engine.run(x) for engine in own], before)
    sys.exit()
assert os.wait()[1] == 0
numpy.testing.assert_equal([engine.run(x) for engine in inherited], before)
"""
    subprocess.run([sys.executable, "-c", script, model, quantized], check=True)
