"""Download a vision transformer from Hugging Face and export it to ONNX with a dynamic batch."""

import argparse
from pathlib import Path

import torch
import transformers


def export(name: str, output: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    side = model.config.image_size
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, side, side),),
        output,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes={"pixel_values": {0: "batch"}},
        opset_version=18,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--model", default="google/vit-base-patch16-224", help="default: %(default)s")
    args = parser.parse_args()
    export(args.model, args.output)


if __name__ == "__main__":
    main()
