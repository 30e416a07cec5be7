"""ImageNet samples as Pillow preprocesses them, and a classifier's logits on them."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measure import Array, Tensors, joined, run_onnxruntime
from PIL import Image, ImageOps

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
INPUT = "x"  # As examples/resnet18/export.py names it.


def parse_arguments(description: str | None) -> tuple[Path, Path, Path]:
    """The command line of the scripts that take a classifier: the model, the data and a folder to work in."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path, help="from examples/resnet18/export.py")
    parser.add_argument("imagenet", type=Path, help="holds calib/, val/ and their lists calib.txt and val.txt")
    parser.add_argument("--work", type=Path, default=Path("out/accuracy"), help="keeps the models between runs")
    args = parser.parse_args()
    folder = args.work / args.model.stem
    folder.mkdir(parents=True, exist_ok=True)
    return args.model, args.imagenet, folder


def load_image(path: Path) -> Array:
    """Short side 256, centre crop 224, normalized; 1 x 3 x 224 x 224."""
    image = ImageOps.cover(Image.open(path).convert("RGB"), (256, 256), Image.Resampling.BILINEAR)
    left, top = (round((side - 224) / 2) for side in image.size)
    pixels = np.asarray(image.crop((left, top, left + 224, top + 224)), np.float32) / 255
    return np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None])


def read_list(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text().splitlines()]


def feeds(listing: Path) -> Iterator[Tensors]:
    return ({INPUT: load_image(listing.with_suffix("") / file)} for file, _ in read_list(listing))


def labels(listing: Path) -> Array:
    return np.array([int(label) for _, label in read_list(listing)])


def logits(model: Path, listing: Path, folder: Path, *, exact: bool = False) -> Array:
    """The logits in ONNX Runtime. They are kept in `folder` until the model changes."""
    saved = folder / f"{model.stem}.{listing.stem}.{'exact' if exact else 'stock'}.npy"
    if not saved.exists() or saved.stat().st_mtime < model.stat().st_mtime:
        (values,) = joined(run_onnxruntime(model, feeds(listing), exact=exact)).values()
        np.save(saved, values)
    return np.load(saved)
