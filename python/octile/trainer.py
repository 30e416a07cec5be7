#!/usr/bin/env python3
"""Stands in for Octile's trainer where that was not built: compiles it once for this Python's torch, and becomes it.

It uses only the standard library, so that it also runs as a script, and it never imports torch.
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# As in src/train/protocol.h.
TRAINER_DESCRIPTOR = 3
REPLY_MACHINE_FAILED = 2

TRAINER_FOLDER = Path("src/train/torch")
COMPILER_REMEDY = "Install GCC 12 or later (Debian, Ubuntu: 'apt install g++'), or name a C++20 compiler in $CXX."


class BuildError(Exception):
    """Says why there is no trainer, and the remedy."""


@dataclass(frozen=True)
class Build:
    torch: Path
    sources: list[Path]
    include_folders: list[Path]
    flags: list[str]
    uses_cuda: bool


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def find_sources() -> Path:
    """The folder that is laid out like the repository: a wheel's copy, or the one around this file."""
    package = Path(__file__).resolve().parent
    for root in (package / "_native/share/octile/trainer", package.parent.parent):
        if (root / TRAINER_FOLDER / "sources.txt").is_file():
            return root
    raise BuildError(f"its sources are missing from '{package}'. Install Octile again.")


def find_torch() -> Path:
    """The folder with LibTorch's include/ and lib/."""
    if chosen := os.environ.get("OCTILE_LIBTORCH"):
        torch = Path(chosen).resolve()
        remedy = "Set $OCTILE_LIBTORCH to the folder that holds LibTorch's include/ and lib/."
    elif (spec := importlib.util.find_spec("torch")) and spec.origin:
        torch = Path(spec.origin).parent.resolve()
        if not (torch / "include/ATen").is_dir():  # conda keeps LibTorch in the environment, and only links here.
            torch = (torch / "lib/libtorch_cpu.so").resolve().parent.parent
        remedy = "Install torch again."
    else:
        raise BuildError(f"it needs LibTorch. Add that with '{shlex.quote(sys.executable)} -m pip install torch'.")
    for needed in ("include/ATen/core/Tensor.h", "lib/libtorch_cpu.so"):
        if not (torch / needed).is_file():
            raise BuildError(f"'{torch}' has no {needed}. {remedy}")
    return torch


def find_cuda_headers(torch: Path) -> list[Path]:
    """Empty if they are incomplete. pip's CUDA runtime lacks crt/, which Triton, a dependency of torch, has."""
    folders = [
        *sorted(torch.parent.glob("nvidia/*/include")),
        torch.parent / "triton/backends/nvidia/include",
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "include",
    ]
    found = [
        next((folder for folder in folders if (folder / header).is_file()), None)
        for header in ("cuda_runtime_api.h", "crt/host_defines.h")
    ]
    return [] if None in found else [folder for folder in found if folder]


def describe_build(root: Path, torch: Path) -> Build:
    cuda_headers = find_cuda_headers(torch) if (torch / "lib/libtorch_cuda.so").is_file() else []
    listed = (root / TRAINER_FOLDER / "sources.txt").read_text().splitlines()
    sources = [root / line for line in listed if line.startswith("src/")]
    sources.append(root / TRAINER_FOLDER / ("gpu.cpp" if cuda_headers else "no_gpu.cpp"))
    include_folders = [root / "include", root / "src"]
    libraries = torch / "lib"
    flags = [
        "-std=c++20",
        "-DNDEBUG",
        *(f"-I{folder}" for folder in include_folders),
        *(f"-isystem{folder}" for folder in (torch / "include", *cuda_headers)),
        f"-idirafter{root / TRAINER_FOLDER / 'fallback'}",
        f"-L{libraries}",
        *(["-ltorch_cuda", "-lc10_cuda"] if cuda_headers else []),
        *("-ltorch_cpu", "-lc10", "-pthread", "-Wl,--allow-shlib-undefined"),
        # The older kind of search path comes before $LD_LIBRARY_PATH, which may lead to another LibTorch.
        *("-Wl,--disable-new-dtags", "-Xlinker", f"-rpath={libraries}"),
    ]
    return Build(torch, sources, include_folders, flags, uses_cuda=bool(cuda_headers))


def with_headers(sources: Iterable[Path], include_folders: list[Path]) -> list[Path]:
    files = list(sources)
    for file in files:
        for name in re.findall(rb'^#include "(.+)"', file.read_bytes(), re.MULTILINE):
            headers = (folder / os.fsdecode(name) for folder in include_folders)
            files.extend(header for header in headers if header.is_file() and header not in files)
    return files


def cache_folder(build: Build) -> Path:
    """Changes with the sources and with torch's place and version, for which its library's size and date stand."""
    library = (build.torch / "lib/libtorch_cpu.so").stat()
    key = hashlib.sha256(ascii((build.flags, library.st_size, library.st_mtime_ns)).encode())
    for file in with_headers(build.sources, build.include_folders):
        key.update(file.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path("~/.cache").expanduser()) / "octile/trainer" / key.hexdigest()[:16]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"{f'$CXX, {chosen[0]!r}, was' if chosen else 'a C++ compiler was'} not found. {COMPILER_REMEDY}")


def run_logged(command: list[str], log: Path) -> int:
    with log.open("a", errors="replace") as file:
        print(shlex.join(command), file=file, flush=True)
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, check=False).returncode


def compile_trainer(build: Build, program: Path) -> None:
    """`program` appears only once it is whole and has been seen to start."""
    compiler = find_compiler()
    say(f"Building the trainer for '{build.torch}' ({'CUDA' if build.uses_cuda else 'CPU'}). This is done once.")
    if not build.uses_cuda and (build.torch / "lib/libtorch_cuda.so").is_file():
        say("warning: It cannot use a GPU, as CUDA's headers were not found. Set $CUDA_HOME to a CUDA toolkit.")
    log = program.with_name("build.log")
    log.unlink(missing_ok=True)
    for left_by_a_kill in program.parent.glob("partial-*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=program.parent) as folder:
        # As one unit, LibTorch's headers are read once, which is most of the work.
        unit, partial = Path(folder, "trainer.cpp"), Path(folder, program.name)
        unit.write_bytes(b"".join(b'#include "%s"\n' % bytes(source) for source in build.sources))
        failed = run_logged([*compiler, str(unit), "-o", str(partial), *build.flags], log) != 0
        # With an argument the trainer only prints its usage.
        if failed or run_logged([str(partial), "--help"], log) != 2:
            lines = log.read_text(errors="replace").splitlines()[1:]
            cause = next((line for line in lines if re.search(r"error|undefined|not found", line)), "")
            raise BuildError(
                f"'{compiler[0]}' could not build it for '{build.torch}', which should be torch 2.10 or later. "
                f"{COMPILER_REMEDY} The messages are in '{log}'. {cause[-300:]}".rstrip()
            )
        partial.replace(program)


def built_trainer() -> Path:
    build = describe_build(find_sources(), find_torch())
    program = cache_folder(build) / "octile-trainer"
    if program.is_file():
        return program
    program.parent.mkdir(parents=True, exist_ok=True)
    with program.with_name("lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another process that is building the trainer.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.is_file():
            compile_trainer(build, program)
    return program


def report(message: str) -> None:
    """Answers the first request of the Octile that started this process, so that it raises `message` as its error."""
    try:
        octile = socket.socket(fileno=TRAINER_DESCRIPTOR)
    except OSError:
        say(message)
        return
    text = message.encode(errors="replace")
    with octile, contextlib.suppress(ConnectionError):
        octile.sendall(struct.pack("=BQ", REPLY_MACHINE_FAILED, len(text)) + text)
        while octile.recv(4096):  # It must be able to finish asking.
            pass


def main() -> int:
    try:
        program = built_trainer()
        os.execv(program, [str(program), *sys.argv[1:]])
    except BuildError as error:
        report(f"Cannot set up the trainer: {error}")
    except (OSError, RuntimeError) as error:
        report(f"Cannot set up the trainer: {error}. Set $XDG_CACHE_HOME to a folder where it can be written and run.")
    except KeyboardInterrupt:
        return 130
    return 3


if __name__ == "__main__":
    sys.exit(main())
