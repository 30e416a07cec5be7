"""Write compact.onnx, an untrained depthwise-separable CNN of the kind that microcontrollers run. Needs torch and onnx.

`octile train --fresh` puts a BatchNorm after each convolution.
"""

import itertools
from pathlib import Path

import torch
from torch import nn

CHANNELS = (16, 24, 24, 48, 48, 48, 48)


def make_model() -> nn.Module:
    """Halves the image wherever the channels grow."""
    layers = [nn.Conv2d(1, CHANNELS[0], 3, padding=1), nn.ReLU()]
    for inputs, outputs in itertools.pairwise(CHANNELS):
        depthwise = nn.Conv2d(inputs, inputs, 3, stride=2 if outputs > inputs else 1, padding=1, groups=inputs)
        layers += [depthwise, nn.ReLU(), nn.Conv2d(inputs, outputs, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], 10))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.onnx.export(
        make_model(),
        (torch.zeros(1, 1, 28, 28),),
        Path(__file__).with_suffix(".onnx"),
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
