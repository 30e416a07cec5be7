"""Architectures of many families, with random weights and one input each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import baselines
import timm
import torch
import torchvision
import transformers
from torch import nn

Made = tuple[nn.Module, torch.Tensor]


@dataclass(frozen=True)
class Architecture:
    family: str
    batch: int  # One at which it would be served.
    make: Callable[[int], Made]
    exporter: Literal["dynamic", "static", "dynamo"] = "dynamic"  # The first two are TorchScript's.


class Picked(nn.Module):
    """One of a model's results."""

    def __init__(self, inner: nn.Module, key: int | str = 0, **options: object) -> None:
        super().__init__()
        self.inner, self.key, self.options = inner, key, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x, **self.options)[self.key]


class UNet(nn.Module):
    """As nnU-Net builds it, for images or volumes."""

    def __init__(self, rank: int, widths: list[int]) -> None:
        super().__init__()
        kinds = ("Conv", "ConvTranspose", "MaxPool", "InstanceNorm")
        conv, transposed, pool, norm = (getattr(nn, f"{kind}{rank}d") for kind in kinds)

        def unit(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(conv(inputs, outputs, 3, padding=1), norm(outputs, affine=True), nn.LeakyReLU())

        self.down = nn.ModuleList(nn.Sequential(unit(a, b), unit(b, b)) for a, b in pairwise([1, *widths]))
        self.up = nn.ModuleList(transposed(b, a, 2, 2) for a, b in pairwise(widths))
        self.merge = nn.ModuleList(nn.Sequential(unit(2 * a, a), unit(a, a)) for a in widths[:-1])
        self.pool, self.head = pool(2), conv(widths[0], 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.merge[level](torch.cat([self.up[level](x), skips[level]], 1))
        return self.head(x)


def with_statistics(model: nn.Module, x: torch.Tensor) -> Made:
    """Real statistics keep every layer's activations alive, as do weights in place of training's first zeros."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-4:
            parameter.data.uniform_(-0.2, 0.2)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    model.train()(torch.randn(2, *x.shape[1:]))
    return model.eval(), x


def from_timm(name: str, batch: int) -> Made:
    return with_statistics(timm.create_model(name), torch.randn(batch, 3, 224, 224))


def from_torchvision(name: str, shape: tuple[int, ...], batch: int) -> Made:
    return with_statistics(torchvision.models.get_model(name), torch.randn(batch, *shape))


def segmenter(name: str, batch: int) -> Made:
    model = torchvision.models.get_model(name, weights_backbone=None)
    return with_statistics(Picked(model, "out"), torch.randn(batch, 3, 384, 384))


def unet(rank: int, widths: list[int], side: int, batch: int) -> Made:
    return UNet(rank, widths).eval(), torch.randn(batch, 1, *[side] * rank)


def text_model(config: Any, length: int, batch: int) -> Made:
    config.use_cache = False
    return Picked(transformers.AutoModel.from_config(config)).eval(), torch.randint(5, 30000, (batch, length))


def whisper_encoder(batch: int) -> Made:
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    config = transformers.WhisperConfig(**sizes, decoder_layers=1, decoder_attention_heads=8)
    return Picked(transformers.WhisperModel(config).encoder).eval(), torch.randn(batch, 80, 3000)


def wav2vec2(batch: int) -> Made:
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=6))
    nn.utils.parametrize.remove_parametrizations(model.encoder.pos_conv_embed.conv, "weight")
    return Picked(model).eval(), torch.randn(batch, 64000)


LLAMA = transformers.LlamaConfig(
    hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16, num_key_value_heads=4
)
CLASSIFIERS = {
    "Residual": ["resnext50_32x4d", "seresnet50", "regnety_016"],
    "Mobile": ["mobilenetv3_large_100", "efficientnet_b0"],
    "Branching": ["densenet121", "inception_v3"],
    "Large kernels": ["convnext_tiny"],
    "Vision transformer": ["swin_tiny_patch4_window7_224", "mobilevit_s"],
    "Mixer": ["mixer_b16_224"],
}
ARCHITECTURES = {
    "resnet18": Architecture("Residual", 32, partial(baselines.make_case, "resnet18")),
    "resnet50": Architecture("Residual", 128, partial(baselines.make_case, "resnet50")),
    "mobilenet_v2": Architecture("Mobile", 128, partial(baselines.make_case, "mobilenet_v2")),
    "shufflenet_v2": Architecture("Mobile", 32, partial(from_torchvision, "shufflenet_v2_x1_0", (3, 224, 224))),
    **{
        name: Architecture(family, 32, partial(from_timm, name))
        for family, names in CLASSIFIERS.items()
        for name in names
    },
    "vit": Architecture("Vision transformer", 32, partial(baselines.make_case, "vit")),
    "detector": Architecture("Detection", 8, partial(baselines.make_case, "detector")),
    "deeplabv3": Architecture("Segmentation", 8, partial(segmenter, "deeplabv3_resnet50")),
    "unet2d": Architecture("Segmentation", 8, partial(unet, 2, [32, 64, 128, 256], 256)),
    "unet3d": Architecture("Volumes", 1, partial(unet, 3, [32, 64, 128], 64)),
    "r3d_18": Architecture("Volumes", 4, partial(from_torchvision, "r3d_18", (3, 16, 112, 112))),
    "bert": Architecture("Text encoder", 32, partial(baselines.make_case, "bert")),
    "gpt2": Architecture("Decoder", 8, partial(text_model, transformers.GPT2Config(n_layer=6), 256), "dynamo"),
    "llama": Architecture("Decoder", 8, partial(text_model, LLAMA, 256), "dynamo"),
    "whisper_encoder": Architecture("Speech", 4, whisper_encoder),
    "wav2vec2": Architecture("Speech", 8, wav2vec2),
    "lstm512": Architecture("Recurrent", 32, partial(baselines.make_case, "lstm512"), "static"),
}


def architecture_of(name: str) -> Architecture:
    return ARCHITECTURES.get(name, Architecture("timm", 32, partial(from_timm, name)))
