"""Download a text classifier from Hugging Face and export it to ONNX with a dynamic batch and length."""

import argparse
from pathlib import Path

import torch
import transformers

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ["input_ids", "attention_mask"]


class Logits(torch.nn.Module):
    """Gives the exporters plain tensors in and out."""

    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.classifier(input_ids=input_ids, attention_mask=attention_mask).logits


def export(name: str, output: Path, *, dynamo: bool) -> None:
    model = Logits(transformers.AutoModelForSequenceClassification.from_pretrained(name)).eval()
    ids = torch.ones(2, 8, dtype=torch.int64)
    mask = torch.ones_like(ids)
    mask[1, 5:] = 0  # Without any padding, the trace may leave the mask out.
    axes = {input_name: {0: "batch", 1: "seq"} for input_name in INPUTS}
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        (ids, mask),
        output,
        input_names=INPUTS,
        output_names=["logits"],
        opset_version=18 if dynamo else 17,
        dynamo=dynamo,
        dynamic_shapes=axes if dynamo else None,
        dynamic_axes=None if dynamo else axes | {"logits": {0: "batch"}},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--exporter", choices=("dynamo", "torchscript"), default="dynamo", help="default: %(default)s")
    args = parser.parse_args()
    export(args.model, args.output, dynamo=args.exporter == "dynamo")


if __name__ == "__main__":
    main()
