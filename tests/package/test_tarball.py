"""The tarball, unpacked somewhere else, as a separate CMake project sees it."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "fashion_mnist"


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    packed, unpacked = tmp_path_factory.mktemp("packed"), tmp_path_factory.mktemp("with space")
    output_of("cpack", "--config", ROOT / "build/CPackConfig.cmake", "-B", packed)
    output_of("tar", "-xf", *packed.glob("*.tar.gz"), "-C", unpacked, "--strip-components=1")
    return unpacked


def test_it_needs_nothing_else_but_the_c_library(prefix):
    for file in [prefix / "bin/octile", *prefix.glob("lib/*.so")]:
        for name, place in re.findall(r"(\S+) => (.*)", output_of("ldd", file)):
            assert re.match(r"lib(c|m|dl|rt|pthread)\.", name) or place.startswith(str(prefix)), place
    result = output_of(prefix / "bin/octile", "eval", EXAMPLE / "model.onnx", "--data", EXAMPLE / "test.npz", "--json")
    assert json.loads(result)["top1"] > 0.85


def test_no_library_is_loaded_from_the_working_folder(prefix, tmp_path):
    (tmp_path / "libz.so.1").write_text("No library.")
    for program in (prefix / "bin/octile", ROOT / "build/bin/octile"):
        assert re.search(r"\d", output_of(program, "--version", cwd=tmp_path))


def test_it_credits_what_it_bundles(prefix):
    assert {"LICENSE", "libonnx", "onnxruntime"} <= {entry.name for entry in prefix.glob("share/octile/licenses/*")}


def test_only_the_public_api_is_exported(prefix):
    symbols = output_of(
        "nm", "--dynamic", "--demangle", "--defined-only", "--format=just-symbols", prefix / "lib/liboctile.so"
    )
    headers = "".join(header.read_text() for header in prefix.glob("include/octile/*.h"))
    names = [re.match(r"octile::(?:\w+::)?~?(\w+=?)", symbol) for symbol in symbols.splitlines()]
    assert names
    assert all(name and f"{name[1]}(" in headers for name in names), symbols


# The one that built Octile, and the system's, which is often too old to link Octile's libraries by itself.
@pytest.mark.parametrize("compiler", [os.environ.get("CXX", "g++"), "c++"])
def test_a_separate_project_quantizes_and_runs(compiler, prefix, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}", "-GNinja"]
    output_of("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, *options)
    output_of("cmake", "--build", tmp_path)
    files = [EXAMPLE / name for name in ("model.onnx", "calibration.npz", "test.npz")]
    text = output_of(tmp_path / "quantize-and-run", *files, cwd=tmp_path)
    int8, fp32 = map(float, re.search(r"Top-1: (\S+) in INT8, (\S+) in float", text).groups())
    assert int8 > fp32 - 0.02 > 0.8
    assert "'logits' has 10 values" in text


def test_its_provider_serves_a_cpp_program_with_its_own_onnx_runtime(prefix, tmp_path):
    runtime = ROOT / ".env/build"
    headers = runtime / "onnxruntime/include/onnxruntime/core/session"
    flags = ["-std=c++20", f"-I{headers}", f"-L{runtime}/lib", f"-Wl,-rpath,{runtime}/lib"]
    source = ROOT / "examples/onnxruntime/session.cpp"
    output_of(os.environ.get("CXX", "g++"), *flags, source, "-lonnxruntime", "-o", tmp_path / "session")
    quick = ["--data", EXAMPLE / "calibration.npz", "--samples", 32, "--effort", "fast", "--device", "cpu"]
    output_of(prefix / "bin/octile", "quantize", EXAMPLE / "model.onnx", *quick, "-o", "q.onnx", cwd=tmp_path)
    first = output_of(tmp_path / "session", prefix / "lib/liboctile_ort.so", "q.onnx", cwd=tmp_path)
    assert all(node["taken"] for node in json.loads((tmp_path / "nodes.json").read_text()))
    np.save(tmp_path / "zeros.npy", np.zeros((1, 1, 28, 28), np.float32))
    output_of(
        prefix / "bin/octile", "run", "q.onnx", "--data", "zeros.npy", "--device", "cpu", "-o", "y.npz", cwd=tmp_path
    )
    assert float(first) == pytest.approx(np.load(tmp_path / "y.npz")["logits"][0, 0], rel=1e-4)
