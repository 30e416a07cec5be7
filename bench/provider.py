"""Time models in Octile's engine, in ONNX Runtime with Octile's provider, and in stock ONNX Runtime.

The three take turns, so that a busy machine slows them alike. Each model is fed the first entry of an .npz file.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import octile
import octile.ort
import onnxruntime


def median_ms(runs: list[Callable[[], object]], seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 20:
        for run, own in zip(runs, times, strict=True):
            for turn in range(6):
                start = time.perf_counter()
                run()
                if turn >= 2:  # The others have emptied the caches.
                    own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL.onnx=SAMPLE.npz")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    options, stock_options = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = stock_options.intra_op_num_threads = args.threads

    print(f"ONNX Runtime {onnxruntime.__version__}, {args.device}, {args.threads} threads")
    print("| Model | Nodes taken | Engine, ms | Provider | Stock | Provider / engine | Stock / provider | Differs by |")
    for case in args.cases:
        model, _, sample = case.rpartition("=")
        engine = octile.Engine(model, device=args.device, threads=args.threads)
        ours = octile.ort.InferenceSession(model, options, args.device)
        stock = onnxruntime.InferenceSession(model, stock_options)
        with np.load(sample) as arrays:
            feed = {
                name: value[:1].copy() if value.ndim and len(value) > 2 else value for name, value in arrays.items()
            }
        pairs = zip(engine.run(feed).values(), ours.run(list(engine.run(feed)), feed), strict=True)
        difference = max(float(np.abs(a - b).max() / np.abs(a).max()) for a, b in pairs)
        taken = [verdict["taken"] for verdict in octile.ort.explain(model, options, args.device)]
        runs: list[Callable[[], object]] = [partial(engine.run, feed), partial(ours.run, None, feed)]
        alone, inside, plain = median_ms([*runs, partial(stock.run, None, feed)], args.seconds)
        print(
            f"| {Path(model).name} | {sum(taken)} of {len(taken)} | {alone:.3f} | {inside:.3f} | {plain:.3f} "
            f"| {inside / alone:.2f} | {plain / inside:.2f} | {difference:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
