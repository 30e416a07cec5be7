"""Runs the `octile` program.

Commands run in a child process. That leaves the GIL free, lets Ctrl-C stop any stage at once, gives the memory back,
and keeps the trainer's LibTorch apart from the caller's.
"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from octile._errors import InputError, MachineError

PACKAGE = Path(__file__).resolve().parent
SECONDS_TO_STOP = 5


class Outcome(NamedTuple):
    passed: bool
    output: str
    warnings: list[str]


def find_program() -> str:
    """Returns the program that OCTILE_PROGRAM names, else this package's, else that of the checkout around it."""
    named = os.environ.get("OCTILE_PROGRAM")
    places = [named] if named else [PACKAGE / "_native/bin/octile", PACKAGE.parent.parent / "build/bin/octile"]
    for place in places:
        if program := shutil.which(place):
            return program
    raise InputError(f"Cannot find the program '{places[0]}'. Install Octile again, or set OCTILE_PROGRAM to its path.")


def program_environment() -> dict[str, str]:
    """Adds this Python, and the script that builds the trainer against its PyTorch."""
    environment = {"OCTILE_PYTHON": sys.executable} | os.environ
    folders = [sysconfig.get_path("scripts", scheme) for scheme in (sysconfig.get_default_scheme(), "posix_user")]
    trainer = shutil.which("octile-trainer", path=os.pathsep.join(folders)) or shutil.which("octile-trainer")
    if trainer:
        environment.setdefault("OCTILE_TRAINER", trainer)
    return environment


def become_program(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process, which keeps a launcher's variables and lets its signals reach the program."""
    try:
        program = find_program()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execve(program, [program, *arguments], program_environment())


def stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def run_program(arguments: Sequence[str], scratch: Path | None = None) -> Outcome:
    """Runs to the end, and passes progress on to sys.stderr. `scratch` holds the inputs that are in memory."""
    environment = program_environment() | {"OCTILE_ENDS_WITH_PARENT": "1", "OCTILE_SCRATCH": str(scratch or "")}
    warnings: list[str] = []
    failure: list[str] = []
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [find_program(), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        try:
            for printed in process.stderr or ():
                line = printed.replace(f"{scratch}{os.sep}", "") if scratch else printed
                if failure or line.startswith("error: "):
                    failure.append(line)
                elif line.startswith("warning: "):
                    warnings.append(line.removeprefix("warning: ").strip())
                elif sys.stderr:
                    sys.stderr.write(line)
            status = process.wait()
        except BaseException:
            stop(process)
            raise
        output.seek(0)
        # A script that ignores SIGCHLD gets the status 0 whatever has happened.
        if status in (0, 1) and not failure:
            return Outcome(status == 0, output.read().decode(errors="replace"), warnings)
    message = "".join(failure).removeprefix("error: ").strip()
    if status == 2:
        raise InputError(message)
    if status == -signal.SIGKILL:
        raise MachineError("Octile was killed, most likely for lack of memory. Use a smaller batch or fewer threads.")
    raise MachineError(message or f"Octile ended with the status {status}. Please report it.")
