"""Time the strongest FP16 baselines that PyTorch and cuDNN give on this GPU.

Each case is timed as CUDA graph replays with its input already on the device. Where several
routes exist (cuDNN's fused convolutions, torch.compile with frozen weights) the fastest counts.
Weights are random: they do not change the time.

    baselines.py [CASE ...] [--json FILE] [--export DIR] [--no-timing] [--quick]

A CASE is model:batch, such as resnet18:1. --export writes the same model as DIR/model-batch.onnx
(FP32, opset 17) with calibration samples in DIR/model-batch.npz, to quantize and time beside it.
All cases take over five minutes, nearly all of it torch.compile. --quick leaves that route out for
the ResNets, whose cuDNN route needs no compiling and is at most 10% slower.
"""

import argparse
import copy
import json
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from networks import AutoEncoder, Detector
from torch.nn.utils.fusion import fuse_conv_bn_eval

CASES = [f"{name}:{batch}" for name in ("resnet18", "resnet50") for batch in (1, 32, 128)]
CASES += ["mobilenet_v2:1", "mobilenet_v2:128", "autoencoder:8", "detector:8"]
CASES += [f"{name}:{batch}" for name in ("bert", "vit", "lstm512", "lstm1024") for batch in (1, 32)]
SEQUENCE = 128
# With the side of their images.
OWN_NETWORKS: dict[str, tuple[Any, int]] = {"autoencoder": (AutoEncoder, 256), "detector": (Detector, 640)}

Forward = Callable[[torch.Tensor], torch.Tensor]


class FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.inner(*inputs)[0]


def make_case(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """Return an FP32 model in inference mode and one input for it."""
    if name == "bert":
        import transformers

        bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        return FirstOutput(bert).eval(), torch.randint(0, 30000, (batch, SEQUENCE))
    if name.startswith("lstm"):
        width = int(name.removeprefix("lstm"))
        return FirstOutput(torch.nn.LSTM(width, width)).eval(), torch.randn(SEQUENCE, batch, width)
    network, side = OWN_NETWORKS.get(name, (getattr(torchvision.models, name, None), 224))
    images = torch.randn(batch, 3, side, side)
    if name == "vit":
        import timm

        return timm.create_model("vit_base_patch16_224").eval(), images
    if network is None:
        raise SystemExit(f"Unknown model {name}. The cases are: {' '.join(CASES)}")
    model = network()
    for module in model.modules():  # Real statistics keep every layer's activations alive.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.randn(8, 3, side, side))
    return model.eval(), images


def cudnn_fused_resnet(model: torch.nn.Module) -> Forward:
    """Run a torchvision ResNet with one cuDNN call per conv + bias + add + relu."""

    def fold(conv: torch.nn.Conv2d, norm: torch.nn.BatchNorm2d) -> torch.nn.Conv2d:
        return fuse_conv_bn_eval(conv, norm).cuda().half().to(memory_format=torch.channels_last)

    def conv_relu(x: torch.Tensor, conv: torch.nn.Conv2d, skip: torch.Tensor | None = None) -> torch.Tensor:
        shape = (conv.stride, conv.padding, conv.dilation, 1)
        if skip is None:
            return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *shape)
        return torch.cudnn_convolution_add_relu(x, conv.weight, skip, 1.0, conv.bias, *shape)

    stem, head = fold(model.conv1, model.bn1), copy.deepcopy(model.fc).cuda().half()
    blocks = []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        numbers = [i for i in (1, 2, 3) if hasattr(block, f"conv{i}")]
        convs = [fold(getattr(block, f"conv{i}"), getattr(block, f"bn{i}")) for i in numbers]
        blocks.append((convs, fold(*block.downsample) if block.downsample else None))

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.max_pool2d(conv_relu(x, stem), 3, 2, 1)
        for convs, downsample in blocks:
            skip = downsample(x) if downsample else x
            for conv in convs[:-1]:
                x = conv_relu(x, conv)
            x = conv_relu(x, convs[-1], skip)
        return head(x.mean((2, 3)))

    return forward


def replay_ms(function: Forward, x: torch.Tensor, replays: int = 30, rounds: int = 7) -> float:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(x)
    times = []
    for _ in range(rounds + 1):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / replays)
    return statistics.median(times[1:])


def time_routes(name: str, model: torch.nn.Module, x: torch.Tensor, quick: bool) -> dict[str, float]:
    if quick and name.startswith("resnet"):
        x = x.cuda().half().contiguous(memory_format=torch.channels_last)
        return {"cudnn": replay_ms(cudnn_fused_resnet(model), x)}
    half = copy.deepcopy(model).cuda().half()
    x = x.cuda().half() if x.is_floating_point() else x.cuda()
    if name.startswith("lstm"):
        return {"cudnn": replay_ms(half, x)}
    if name.startswith(("resnet", "mobilenet", *OWN_NETWORKS)):
        half = half.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    torch.compiler.reset()
    routes = {"compile": replay_ms(torch.compile(half, dynamic=False), x)}
    if name.startswith("resnet"):
        routes["cudnn"] = replay_ms(cudnn_fused_resnet(model), x)
    return routes


def export(model: torch.nn.Module, x: torch.Tensor, stem: Path) -> None:
    torch.onnx.export(model, (x,), f"{stem}.onnx", input_names=["x"], opset_version=17, dynamo=False)
    np.savez(f"{stem}.npz", x=x.numpy())


def export_masked(bert: torch.nn.Module, ids: torch.Tensor, stem: Path) -> None:
    """The same BERT with an attention mask, and samples whose last quarter is padding."""
    mask = (torch.arange(SEQUENCE) < SEQUENCE * 3 // 4).long().expand_as(ids).contiguous()
    torch.onnx.export(
        bert, (ids, mask), f"{stem}.masked.onnx", input_names=["x", "mask"], opset_version=17, dynamo=False
    )
    np.savez(f"{stem}.masked.npz", x=ids.numpy(), mask=mask.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--export", type=Path)
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()

    from torch._inductor import config

    warnings.simplefilter("ignore")
    config.freezing = True
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    best = {}
    for case in args.cases:
        name, batch = case.split(":")
        torch.manual_seed(0)
        model, x = make_case(name, int(batch))
        if args.export:
            args.export.mkdir(parents=True, exist_ok=True)
            export(model, x, args.export / f"{name}-{batch}")
            if name == "bert":
                export_masked(model, x, args.export / f"{name}-{batch}")
        if not args.no_timing:
            routes = time_routes(name, model, x, args.quick)
            best[case] = min(routes.values())
            print(f"{case:18} {best[case]:8.4f} ms  ", {k: round(v, 4) for k, v in routes.items()}, flush=True)
    if args.json:
        args.json.write_text(json.dumps(best, indent=2) + "\n")


if __name__ == "__main__":
    main()
