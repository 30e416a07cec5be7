"""Download the four checkpoints that hard.py measures from Hugging Face, and export each as FOLDER/NAME.onnx."""

import argparse
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import transformers


class Outputs(torch.nn.Module):
    """Gives some fields of a model's result as a tuple."""

    def __init__(self, model: torch.nn.Module, fields: list[str]) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(x)
        return tuple(result[field] for field in self.fields) if isinstance(result, dict) else (result,)


MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[int, ...], list[str]]] = {
    "mobilenet_v3": (
        lambda: timm.create_model("hf_hub:timm/mobilenetv3_large_100.ra_in1k", pretrained=True),
        (3, 224, 224),
        ["logits"],
    ),
    "dinov2_small": (
        lambda: transformers.AutoModel.from_pretrained("facebook/dinov2-small"),
        (3, 224, 224),
        ["last_hidden_state"],
    ),
    "wav2vec2_base": (
        lambda: transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"),
        (32000,),
        ["logits"],
    ),
    "detr_resnet50": (
        lambda: transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50"),
        (3, 384, 384),
        ["logits", "pred_boxes"],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, (load, shape, outputs) in MODELS.items():
        torch.onnx.export(
            Outputs(load(), outputs).eval(),
            (torch.zeros(2, *shape),),
            folder / f"{name}.onnx",
            input_names=["x"],
            output_names=outputs,
            dynamic_axes={tensor: {0: "batch"} for tensor in ("x", *outputs)},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main()
