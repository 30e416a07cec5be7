"""Passes the messages of one Octile process to the others, through this Python's PyTorch or mpi4py.

src/cluster/relay.cpp starts it and says what the two send each other. It needs nothing of Octile's package.
"""

import argparse
import contextlib
import datetime
import importlib.util
import socket
import struct
import sys
import threading
import time
from typing import BinaryIO, Protocol

LONGEST_SILENCE = 120  # Seconds.
CHUNK_BYTES = 4 << 20  # The store refuses values over 8 MB.
LENGTH = struct.Struct("=Q")


class Group(Protocol):
    size: int

    def gather(self, message: bytes, root: int | None) -> list[bytes]:
        """What each process gave. With a `root`, only that one gets them."""

    def broadcast(self, message: bytes) -> bytes:
        """What rank 0 gave."""

    def leave(self) -> None: ...

    def abort(self, status: int) -> None: ...


class MpiGroup:
    def __init__(self) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5  # For messages over 2 GB.

        self.world = pkl5.Intracomm(MPI.COMM_WORLD)
        self.size = self.world.size

    def gather(self, message: bytes, root: int | None) -> list[bytes]:
        return self.world.allgather(message) if root is None else self.world.gather(message, root) or []

    def broadcast(self, message: bytes) -> bytes:
        return self.world.bcast(message)

    def leave(self) -> None:
        """mpi4py does that at exit."""

    def abort(self, status: int) -> None:
        self.world.Abort(status)


class StoreGroup:
    """Over the store through which torchrun's workers find each other. Gloo would also need each host's own address.

    In each round a process posts one message under a key of its own and reads those of others. The store does not tell
    when a process has died, so each one keeps counting up a key while it lives.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        from torch.distributed import PrefixStore, TCPStore

        self.rank, self.size, self.serves = args.rank, args.size, args.serves
        # The store would listen on every interface, which a job on one machine does not need.
        is_local = args.serves and args.host in ("127.0.0.1", "localhost")
        listener = socket.create_server(("127.0.0.1", args.port)).detach() if is_local else None
        store = TCPStore(
            args.host,
            args.port,
            is_master=args.serves,
            timeout=datetime.timedelta(seconds=LONGEST_SILENCE),
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=False,  # Not every build has it.
        )
        # torchrun's store outlives this program, which a worker may start more than once.
        start = store.add(f"octile/{args.attempt}/starts/{self.rank}", 1)
        self.store = PrefixStore(f"octile/{args.attempt}/{start}", store)
        self.round = 0
        self.posted: list[str] = []
        self.has_ended = threading.Event()
        self.pulse = threading.Thread(target=self.keep_counting, daemon=True)
        self.pulse.start()

    def keep_counting(self) -> None:
        with contextlib.suppress(RuntimeError):  # The main thread reports it at its next call.
            while not self.has_ended.wait(1):
                self.store.add(f"pulse/{self.rank}", 1)

    def wait_for(self, key: str, rank: int) -> None:
        """For as long as `rank` lives."""
        pulses, heard, pause = 0, time.monotonic(), 5e-5
        while not self.store.check([key]):
            if self.store.check([f"failed/{rank}"]):
                raise RuntimeError(f"Rank {rank} has failed: see its error")
            if (now := self.store.add(f"pulse/{rank}", 0)) != pulses:
                pulses, heard = now, time.monotonic()
            if time.monotonic() - heard > LONGEST_SILENCE:
                raise RuntimeError(f"Rank {rank} has died or never started")
            time.sleep(pause)
            pause = min(1.25 * pause, 0.02)

    def post(self, message: bytes) -> None:
        """The chunks, and last their number."""
        key = f"{self.round}/{self.rank}"
        starts = range(0, len(message), CHUNK_BYTES)
        values = {f"{key}/{number}": message[start : start + CHUNK_BYTES] for number, start in enumerate(starts)}
        for name, value in (values | {key: str(len(starts)).encode()}).items():
            self.store.set(name, value)
            self.posted.append(name)

    def fetch(self, rank: int) -> bytes:
        key = f"{self.round}/{rank}"
        self.wait_for(key, rank)
        return b"".join(self.store.get(f"{key}/{number}") for number in range(int(self.store.get(key))))

    def gather(self, message: bytes, root: int | None) -> list[bytes]:
        earlier = len(self.posted)
        self.post(message)
        parts = [self.fetch(rank) for rank in range(self.size)] if root in (None, self.rank) else []
        if parts:  # Every process has begun this round, and so has read what was posted before it.
            self.forget(earlier)
        self.round += 1
        return parts

    def broadcast(self, message: bytes) -> bytes:
        """It always follows a `gather` at rank 0, which has therefore read all that the others have posted."""
        if self.rank == 0:
            self.post(message)
        else:
            message = self.fetch(0)
            self.forget(len(self.posted))
        self.round += 1
        return message

    def forget(self, count: int) -> None:
        for name in self.posted[:count]:
            self.store.delete_key(name)
        del self.posted[:count]

    def end(self, key: str) -> None:
        self.has_ended.set()
        self.pulse.join()
        self.store.set(f"{key}/{self.rank}", "1")

    def leave(self) -> None:
        self.end("left")
        for rank in range(self.size if self.serves else 0):
            self.wait_for(f"left/{rank}", rank)

    def abort(self, status: int) -> None:
        self.end("failed")


def summed(group: Group, values: bytes) -> bytes:
    """Rank 0 adds, so that all get the same bits, and the traffic does not grow with the square of their number."""
    import numpy as np

    parts = group.gather(values, root=0)
    if any(len(part) != len(values) for part in parts):
        raise RuntimeError("The processes are at different steps of the job. Give them all the same arguments")
    total = sum((np.frombuffer(part, np.float32) for part in parts), np.zeros(len(values) // 4, np.float32))
    return group.broadcast(total.tobytes() if parts else b"")


def reply(octile: socket.socket, kind: bytes, parts: list[bytes]) -> None:
    octile.sendall(kind + LENGTH.pack(len(parts)))
    for part in parts:
        octile.sendall(LENGTH.pack(len(part)))
        octile.sendall(part)


def serve(group: Group, requests: BinaryIO, octile: socket.socket) -> None:
    while kind := requests.read(1):
        message = requests.read(*LENGTH.unpack(requests.read(LENGTH.size)))
        if kind == b"l":
            with contextlib.suppress(RuntimeError):  # The work is done, so nothing is lost.
                group.leave()
            return
        if kind == b"a":
            with contextlib.suppress(RuntimeError):  # Without the store, the others fail anyway.
                group.abort(int(message))
            return
        try:
            reply(octile, b"+", group.gather(message, None) if kind == b"g" else [summed(group, message)])
        except RuntimeError as error:
            reply(octile, b"-", [str(error).splitlines()[0].encode()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("torch", "mpi4py"))
    for name in ("descriptor", "rank", "size", "port", "serves"):
        parser.add_argument(name, type=int)
    parser.add_argument("--host")
    parser.add_argument("--attempt")
    args = parser.parse_args()
    args.serves = bool(args.serves)
    with socket.socket(fileno=args.descriptor) as octile, octile.makefile("rb") as requests:
        if not importlib.util.find_spec(args.library):
            return reply(octile, b"?", [f"'{sys.executable}' has no {args.library}".encode()])
        try:
            group: Group = StoreGroup(args) if args.library == "torch" else MpiGroup()
        except (ImportError, OSError, RuntimeError) as error:
            return reply(octile, b"-", [str(error).splitlines()[0].encode()])
        reply(octile, b"+", [str(group.size).encode()])
        serve(group, requests, octile)


if __name__ == "__main__":
    main()
