"""Open, run and close many sessions with Octile's provider, then run one from eight threads, and watch the process."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import octile.ort


def usage() -> str:
    megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    threads, files = (len(list(Path("/proc/self", folder).iterdir())) for folder in ("task", "fd"))
    return f"{megabytes:.1f} MB, {threads} threads, {files} files"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sample", help="an .npz file with the inputs of one run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sessions", type=int, default=1000)
    args = parser.parse_args()
    feed = dict(np.load(args.sample))
    expected = octile.ort.InferenceSession(args.model, device=args.device).run(None, feed)[0]
    for number in range(1, args.sessions + 1):
        result = octile.ort.InferenceSession(args.model, device=args.device).run(None, feed)[0]
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        if number % (args.sessions // 5) == 0:
            print(f"After {number} sessions: {usage()}", flush=True)
    session = octile.ort.InferenceSession(args.model, device=args.device)
    for turn in range(1, 4):
        with ThreadPoolExecutor(8) as pool:
            for result in pool.map(lambda _: session.run(None, feed)[0], range(4000)):
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        print(f"After {4000 * turn} runs on eight threads: {usage()}", flush=True)


if __name__ == "__main__":
    main()
