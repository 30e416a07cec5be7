import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from manual import ROOT
from stand_ins import write_stand_ins


@pytest.fixture(scope="session")
def program():
    file = Path(os.environ.get("OCTILE_PROGRAM", ROOT / "build" / "bin" / "octile")).resolve()
    assert file.is_file(), f"There is no {file}. Run make, or set OCTILE_PROGRAM."
    return file


@pytest.fixture(scope="session")
def environment(program, tmp_path_factory):
    """`octile` and `python` are the ones under test, and no GPU is seen, so that every machine runs the same."""
    commands = tmp_path_factory.mktemp("bin")
    (commands / "octile").symlink_to(program)
    path = os.pathsep.join([str(commands), str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def stand_in_folder(program, environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(folder, program, environment)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def run(stand_in_folder, environment):
    """Runs a command in this test's own copy of the stand-ins, and returns its standard output. It must succeed."""

    def run_in_copy(*command):
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        if done.returncode != 0 and "the trainer: it needs LibTorch" in done.stderr:
            pytest.skip("needs LibTorch, which 'make plugins' installs")
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(stand_in_folder, folder, symlinks=True, dirs_exist_ok=True)
        yield run_in_copy
