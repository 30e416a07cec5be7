"""Time the engine, with no flag but the device, beside PyTorch's best FP16 on architectures of many families.

    architectures.py [CASE ...] [--no-baselines] [--work DIR] [--patience SECONDS]

A CASE is a name from families.py or from timm, or name:batch. Cases are prepared side by side and timed one at a time,
which takes about 4 GB of memory for each. --work keeps the models, and each one's `inspect` as JSON.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
sys.path.append(str(Path(__file__).resolve().parents[1] / "accuracy"))

import baselines
import numpy as np
import torch
from families import ARCHITECTURES, Architecture, Made, architecture_of
from measure import octile, print_heading, print_row, sqnr_db
from table import all_values, file_of, quantize
from torch._inductor import config


def fp16_routes(name: str, model: torch.nn.Module, x: torch.Tensor) -> tuple[list[baselines.Forward], torch.Tensor]:
    half, x = copy.deepcopy(model).cuda().half(), x.cuda().half() if x.is_floating_point() else x.cuda()
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim):
        half, x = half.to(memory_format=layout), x.contiguous(memory_format=layout)
    routes = [half, torch.compile(half, dynamic=False)]
    if name in ("resnet18", "resnet50"):
        routes.append(baselines.cudnn_fused_resnet(model))
    for route in routes:
        route(x)
    return routes, x


def export(model: torch.nn.Module, x: torch.Tensor, file: Path, architecture: Architecture) -> torch.Tensor:
    """Return the samples to calibrate on. With a dynamic batch, two are enough."""
    if architecture.exporter == "dynamo":
        torch.onnx.export(model, (x,), file, input_names=["x"], opset_version=18, dynamo=True, verbose=False)
        return x
    few, axes = (x, None) if architecture.exporter == "static" else (x[:2], {"x": {0: "batch"}})
    torch.onnx.export(model, (few,), file, input_names=["x"], dynamic_axes=axes, opset_version=17, dynamo=False)
    return few


def prepare(case: str, work: Path) -> Made:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    name, batch = case.split(":")
    model, x = architecture_of(name).make(int(batch))
    source, few, target = (file_of(work, case, suffix) for suffix in ("onnx", "few.npz", "int8.onnx"))
    np.savez(few, x=export(model, x, source, architecture_of(name)).numpy())
    np.savez(file_of(work, case, "npz"), x=x.numpy())
    quantize(source, few, target)
    return model, x


def serve(case: str, work: Path, with_baselines: bool, parent: Connection) -> None:
    """Prepare a case, say so, and time its baselines when told to."""
    warnings.simplefilter("ignore")
    config.freezing = torch.backends.cudnn.benchmark = True
    model, x = prepare(case, work)
    np.savez(file_of(work, case, "float.npz"), copy.deepcopy(model).cuda()(x.cuda()).cpu().numpy())
    routes, x = fp16_routes(case.split(":")[0], model, x) if with_baselines else ([], x)
    print("Prepared", case, file=sys.stderr)
    parent.send("prepared")
    parent.recv()
    parent.send(min((baselines.replay_ms(route, x, 10, 5) for route in routes), default=np.nan))


def time_engine(work: Path, case: str) -> tuple[float, float, float]:
    """Its milliseconds, its share of multiply-adds in INT8, and its SQNR to the float model."""
    engine, outputs, data = (file_of(work, case, suffix) for suffix in ("engine", "out.npz", "npz"))
    sizes = np.load(data)["x"].shape
    shape = ("--shape", "x:" + "x".join(map(str, sizes)))
    octile("build", file_of(work, case, "int8.onnx"), "-o", engine, *shape, device="cuda")
    timing = octile("bench", engine, *shape, "--seconds", 0.3, device="cuda")
    report = octile("inspect", engine, *shape, device="cuda")
    file_of(work, case, "inspect.json").write_text(json.dumps(report))
    octile("run", engine, "--data", data, "--batch", sizes[0], "-o", outputs, device="cuda")
    decibels = sqnr_db(all_values(file_of(work, case, "float.npz")), all_values(outputs))
    return timing["median_ms"], report["int8_mac_share"], decibels


@contextmanager
def noting_failure(case: str, failed: set[str]) -> Iterator[None]:
    try:
        yield
    except (EOFError, RuntimeError):
        traceback.print_exc(limit=0)
        failed.add(case)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--patience", type=float, default=1200, help="seconds after which an unprepared case fails")
    args = parser.parse_args()
    cases = [case if ":" in case else f"{case}:{architecture_of(case).batch}" for case in args.cases]
    failed: set[str] = set()
    ratios, servers, processes = {}, {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        work = args.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        for case in cases:
            servers[case], theirs = multiprocessing.Pipe()
            arguments = (case, work, not args.no_baselines, theirs)
            processes[case] = multiprocessing.get_context("fork").Process(target=serve, args=arguments, daemon=True)
            processes[case].start()
            theirs.close()
        deadline = time.monotonic() + args.patience
        for case in cases:
            with noting_failure(case, failed):
                if not servers[case].poll(max(deadline - time.monotonic(), 0)):
                    processes[case].kill()
                servers[case].recv()
        print_heading("Family", "Model", "Batch", "Baseline ms", "Octile ms", "Ratio", "INT8 share", "SQNR, dB")
        for case in (case for case in cases if case not in failed):
            with noting_failure(case, failed):
                servers[case].send("time")
                baseline_ms = servers[case].recv()
                ms, share, decibels = time_engine(work, case)
                ratios[case] = baseline_ms / ms
                name, batch = case.split(":")
                times = (f"{baseline_ms:.3f}", f"{ms:.3f}", f"{ratios[case]:.2f}")
                print_row(architecture_of(name).family, name, batch, *times, f"{share:.0%}", f"{decibels:.0f}")
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios.values())
    print(f"\nGeometric mean {mean:.2f}, worst {worst:.2f}. Failed: {' '.join(sorted(failed)) or 'none'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
