"""Download a pretrained timm classifier from Hugging Face and export it to ONNX with a dynamic batch."""

import argparse
from pathlib import Path

import timm
import torch


def export(name: str, output: Path) -> None:
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, 224, 224),),
        output,
        input_names=["x"],
        output_names=["logits"],
        dynamic_axes={"x": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="default: %(default)s")
    args = parser.parse_args()
    export(args.model, args.output)


if __name__ == "__main__":
    main()
