"""Time a first pass over changing shapes on one thread, in Octile and in ONNX Runtime by turns.

    traffic.py MODEL PEER_MODEL FOLDER    runs each .npz file of FOLDER as one batch
    traffic.py MODEL PEER_MODEL TOKENS    has a decoder with `past_key_values.*` inputs generate so many tokens

Every round opens the model anew and warms it up with one run.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import octile
import onnxruntime

ROUNDS = 5
PROMPT = 16
Arrays = dict[str, Any]
Run = Callable[[Arrays], Arrays]


def open_octile(model: Path) -> Run:
    return octile.Engine(model, device="cpu", threads=1).run


def open_peer(model: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def timed(run: Run, feed: Arrays, seconds: list[float]) -> Arrays:
    start = time.perf_counter()
    results = run(feed)
    seconds.append(time.perf_counter() - start)
    return results


def serve(feeds: list[Arrays], run: Run) -> list[float]:
    seconds: list[float] = []
    run(feeds[0])
    for feed in feeds:
        timed(run, feed, seconds)
    return seconds


def decode(empty_cache: Arrays, tokens: int, run: Run) -> list[float]:
    seconds: list[float] = []
    ids, cache = np.arange(100, 100 + PROMPT)[None], empty_cache
    for length in range(PROMPT, PROMPT + tokens + 1):
        places = {"attention_mask": np.ones((1, length), np.int64), "position_ids": np.arange(length)[None]}
        places["position_ids"] = places["position_ids"][:, -ids.size :]
        results = timed(run, {"input_ids": ids, **places, **cache}, seconds)
        ids = results["logits"][:, -1:].argmax(-1)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
    return seconds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("work")
    arguments = parser.parse_args()
    inputs = {spec.name: spec.shape for spec in onnxruntime.InferenceSession(arguments.peer).get_inputs()}
    if arguments.work.isdigit():
        items = int(arguments.work)
        caches = {name: shape for name, shape in inputs.items() if name.startswith("past_key_values")}
        empty = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in caches.items()}
        work = partial(decode, empty, items)
    else:
        feeds = [{name: np.load(file)[name] for name in inputs} for file in sorted(Path(arguments.work).glob("*.npz"))]
        items = sum(len(next(iter(feed.values()))) for feed in feeds)
        work = partial(serve, feeds)
    rounds = [(work(open_octile(arguments.model)), work(open_peer(arguments.peer))) for _ in range(ROUNDS)]
    for name, file, passes in zip(
        ("Octile", "ONNX Runtime"), (arguments.model, arguments.peer), zip(*rounds, strict=True), strict=True
    ):
        rate = statistics.median(items / sum(seconds) for seconds in passes)
        tail = statistics.median(float(np.quantile(seconds, 0.99)) for seconds in passes)
        size = file.stat().st_size / 1e6
        print(f"{name}: {rate:.1f} a second, {tail * 1e3:.1f} ms at the 99th percentile, {size:.1f} MB")


if __name__ == "__main__":
    main()
