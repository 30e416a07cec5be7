"""The installed wheel among other programs: clients of ONNX Runtime, its oldest release, and MPI."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def recipe(tool, name):
    printed = tool("clients").run(f"python {ROOT}/examples/onnxruntime/{name}.py")
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))


def test_sentence_transformers_gives_the_same_embeddings(tool):
    assert recipe(tool, "embeddings")["mean_cosine"] > 0.997


def test_rapidocr_reads_the_same_text(tool):
    assert recipe(tool, "ocr")["same_lines"] >= 0.98


def test_the_provider_passes_its_tests_in_the_oldest_onnx_runtime(tool):
    oldest = tool("oldest_runtime")
    assert oldest.run("python -c 'import onnxruntime; print(onnxruntime.__version__)'").startswith("1.24.")
    oldest.run(f"python -m pytest -q -p no:cacheprovider --basetemp=inner {ROOT}/tests/python/test_provider.py")


def test_mpirun_shares_a_job_through_mpi4py(tool, fashion):
    mpi, plugins = tool("mpi"), ROOT / ".env/plugins"
    # mpirun listens on every interface whatever its flags, so it gets a network of its own.
    alone = "unshare -rn sh -c 'ip link set lo up && exec \"$@\"' sh"
    if not (plugins / "bin/mpirun").exists() or subprocess.run(f"{alone} true", shell=True).returncode != 0:
        pytest.skip("it needs 'make plugins', unshare and ip")
    mpi.environment.pop("OCTILE_PROGRAM", None)
    job = f"python -m octile quantize {fashion}/model.onnx --data {fashion}/calibration.npz --samples 40 --device cpu"
    mpi.run(f"{job} -o one.onnx")
    flags = "--allow-run-as-root --host localhost:2 -n 2 --bind-to none --mca pml ob1 --mca mpi_yield_when_idle 1"
    libraries = f"{plugins}/lib{os.pathsep}{mpi.environment['LD_LIBRARY_PATH']}"
    printed = mpi.run(
        f"{alone} {plugins}/bin/mpirun {flags} {job} -o two.onnx", OCTILE_LAUNCHER="auto", LD_LIBRARY_PATH=libraries
    )
    assert "2 processes share this job, through MPI" in printed
    assert Path("two.onnx").read_bytes() == Path("one.onnx").read_bytes()
