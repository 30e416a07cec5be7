"""Time runs at shapes that the engine has not seen, beside repeated runs at the same shapes.

    shapes.py [--device cuda] [--work DIR] [MODEL ...]

The models have random weights. Each time is the median over the shapes, from the host's memory and back.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent / "accuracy"))

import numpy as np
import timm
import torch
import transformers
from measure import octile, print_heading, print_row
from torch import nn
from torch.nn import functional

SHAPES = 31


class Encoder(nn.Module):
    """BERT-base, with a mask and a pooled output."""

    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=x, attention_mask=x != 0).pooler_output


class Recognizer(nn.Module):
    """A CRNN: convolutions down to one row, then two bidirectional LSTMs along it."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, pool in ((1, 64, (2, 2)), (64, 128, (2, 2)), (128, 256, (2, 1)), (256, 512, (4, 1))):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)]
        self.features = nn.Sequential(*layers)
        self.lstm = nn.LSTM(512, 256, 2, bidirectional=True)
        self.classes = nn.Linear(512, 96)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classes(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0])


class Detector(nn.Module):
    """ResNet-18 under a feature pyramid, with one head for all levels."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18", features_only=True, out_indices=(2, 3, 4))
        self.laterals = nn.ModuleList(nn.Conv2d(channels, 128, 1) for channels in (128, 256, 512))
        self.head = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU(), nn.Conv2d(128, 16, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [lateral(level) for lateral, level in zip(self.laterals, self.backbone(x), strict=True)]
        for i in (1, 0):
            levels[i] = levels[i] + functional.interpolate(levels[i + 1], size=levels[i].shape[2:])
        return torch.cat([self.head(level).flatten(2) for level in levels], 2)


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    axes: dict[int, str]
    sizes: range  # Of each open axis.
    sample: Callable[..., torch.Tensor]


CASES = {
    "bert": Case(Encoder, {1: "length"}, range(16, 257), lambda n: torch.randint(1, 30000, (1, n))),
    "recognizer": Case(Recognizer, {3: "width"}, range(64, 641), lambda n: torch.randn(1, 1, 32, n)),
    "detector": Case(Detector, {2: "height", 3: "width"}, range(192, 513), lambda *n: torch.randn(1, 3, *n)),
}


def prepare(case: Case, folder: Path, repeats: int) -> None:
    """Write the quantized model, a sample of each shape, and a folder that has each `repeats` times in a row."""
    for name in ("new", "repeated"):
        (folder / name).mkdir(parents=True)
    sizes = np.random.default_rng(0).choice(case.sizes, (SHAPES, len(case.axes)), replace=False)
    for i, lengths in enumerate(sizes):
        x, file = case.sample(*map(int, lengths)), folder / "new" / f"{i:02}.npz"
        np.savez(file, x=x.numpy())
        for repeat in range(repeats):
            (folder / "repeated" / f"{i:02}-{repeat:02}.npz").hardlink_to(file)
    source = folder / "float.onnx"
    torch.onnx.export(case.make().eval(), (x,), source, input_names=["x"], dynamic_axes={"x": case.axes}, dynamo=False)
    quick = ("--effort", "fast", "--override", "*=int8", "--samples", 4, "--no-report")
    octile("quantize", source, "--data", folder / "new", *quick, "-o", folder / "int8.onnx", may_miss=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=CASES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--work", type=Path, help="keeps the models")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    print_heading("Model", "From", "New shape, ms", "Repeated, ms", "Ratio", "99th percentile of new, ms")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            case, folder = CASES[name], (args.work or Path(scratch)) / name
            if not folder.exists():
                prepare(case, folder, 2 if args.device == "cpu" else 16)
            ranges = [f"--dim={axis}={case.sizes[0]}..{case.sizes[-1]}" for axis in case.axes.values()]
            octile("build", folder / "int8.onnx", *ranges, "-o", folder / "int8.engine", device=args.device)
            for source in ("int8.onnx", "int8.engine"):
                new, repeated = (
                    octile("bench", folder / source, "--replay", "--data", folder / data, device=args.device)
                    for data in ("new", "repeated")
                )
                first_ms, repeated_ms = new["first_pass"]["median_ms"], repeated["median_ms"]
                times = (f"{ms:.3f}" for ms in (first_ms, repeated_ms))
                ratio, p99_ms = first_ms / repeated_ms, new["first_pass"]["p99_ms"]
                print_row(name, source.split(".")[1], *times, f"{ratio:.2f}", f"{p99_ms:.2f}")


if __name__ == "__main__":
    main()
