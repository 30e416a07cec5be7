"""What the two recipes share: some English to work on, and a clock for the time that models take."""

import contextlib
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import onnxruntime


def sentences() -> list[str]:
    """From Python's own manual, in a fixed random order."""
    found = sorted(set(re.findall(r"\b[A-Z][a-z]+(?: [a-z]+,?){4,40}\.", " ".join(" ".join(topics.values()).split()))))
    random.Random(0).shuffle(found)
    return found


@contextlib.contextmanager
def timing_models() -> Iterator[dict[str, float]]:
    """Gives the seconds that each model's runs take, by the name of its first output."""
    seconds: dict[str, float] = defaultdict(float)
    run = onnxruntime.InferenceSession.run

    def timed(session: Any, *arguments: Any) -> Any:
        start = time.perf_counter()
        results = run(session, *arguments)
        seconds[session.get_outputs()[0].name] += time.perf_counter() - start
        return results

    with mock.patch.object(onnxruntime.InferenceSession, "run", timed):
        yield seconds
