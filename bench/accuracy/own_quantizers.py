"""Quantizes a model with a vendor's own quantizer, on its defaults, and simulates it. toolchains.py runs this."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import Tensors, command_line, simulate


def with_rknn(args: argparse.Namespace, name: str, samples: list[Tensors], scratch: Path) -> None:
    from to_rknn import loaded

    for number, sample in enumerate(samples):
        np.save(scratch / f"{number}.npy", sample[name])
    (scratch / "samples.txt").write_text("\n".join(f"{scratch}/{number}.npy" for number in range(len(samples))))
    shape = list(samples[0][name].shape)
    model = onnx.load(args.model)
    os.chdir(scratch)
    # RKNN fails in that rule on FastestDet, and asks for this.
    rknn = loaded(model, {name: shape}, target_platform="rk3568", disable_rules=["fuse_pad_into_avgpool"])
    rknn.build(dataset=str(scratch / "samples.txt"))
    rknn.init_runtime()
    outputs = [value.name for value in model.graph.output]

    def run(feed: Tensors) -> Tensors:
        return dict(zip(outputs, rknn.inference([feed[name]], data_format="nchw"), strict=True))

    simulate(run, {name: shape}, *args.simulate)


def with_qnn(args: argparse.Namespace, name: str, samples: list[Tensors], scratch: Path) -> None:
    """ONNX Runtime's quantizer with its settings for QNN, in 8 bits and with per-channel weights."""
    import peer
    from onnxruntime.quantization import QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    prepared, quantized = scratch / "prepared.onnx", scratch / "quantized.onnx"
    peer.preprocess(args.model, prepared, optimize=True)
    settings = get_qnn_qdq_config(prepared, peer.Reader(samples), per_channel=True, weight_type=QuantType.QInt8)
    quantize(prepared, quantized, settings)
    shape = "x".join(map(str, samples[0][name].shape))
    words = [quantized, f"--shape={name}:{shape}", "--soc-model=57", "-o", args.output, "--simulate", *args.simulate]
    subprocess.run([sys.executable, "-m", "to_htp", *words], check=True)


def main() -> None:
    quantizers = {"rknn": with_rknn, "qnn": with_qnn}
    parser = command_line(__doc__)
    parser.add_argument("tool", choices=quantizers)
    parser.add_argument("calibration", type=Path)
    args = parser.parse_args()
    with np.load(args.calibration) as arrays, tempfile.TemporaryDirectory() as scratch:
        (name,) = arrays
        quantizers[args.tool](args, name, [{name: sample[None]} for sample in arrays[name]], Path(scratch))


if __name__ == "__main__":
    main()
