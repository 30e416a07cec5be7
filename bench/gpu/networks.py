"""Two networks for what classifiers lack: transposed convolutions, resizing, SiLU and concatenation."""

import torch
from torch import nn


def unit(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class AutoEncoder(nn.Sequential):
    """Halves an image four times, then doubles it by transposed convolutions and by resizing in turn."""

    def __init__(self) -> None:
        def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return unit(inputs, outputs, 3, stride, nn.ReLU)

        def transposed(inputs: int, outputs: int) -> nn.Module:
            convolution = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        super().__init__(
            *(conv(3, 32, 2), conv(32, 64, 2), conv(64, 128, 2), conv(128, 256, 2), conv(256, 256)),
            *(transposed(256, 128), nn.Upsample(scale_factor=2, mode="bilinear"), conv(128, 64)),
            *(transposed(64, 32), nn.Upsample(scale_factor=2, mode="nearest"), conv(32, 32)),
            nn.Conv2d(32, 3, 3, padding=1),
        )


class Stage(nn.Module):
    """Two branches side by side, one of them a chain of bottlenecks."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, skips: bool = True) -> None:
        super().__init__()
        half = outputs // 2
        self.main, self.side, self.merge = unit(inputs, half), unit(inputs, half), unit(outputs, outputs)
        self.chain = nn.ModuleList(nn.Sequential(unit(half, half), unit(half, half, 3)) for _ in range(depth))
        self.skips = skips

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.main(x)
        for bottleneck in self.chain:
            y = y + bottleneck(y) if self.skips else bottleneck(y)
        return self.merge(torch.cat([y, self.side(x)], 1))


class PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.merge = unit(width, width // 2), unit(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.merge(torch.cat(levels, 1))


class Detector(nn.Module):
    """The layers and widths of YOLOv5s, with its three heads joined into one output of boxes by 85 raw values."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            unit(3, 32, 6, 2), unit(32, 64, 3, 2), Stage(64, 64), unit(64, 128, 3, 2), Stage(128, 128, 2)
        )
        self.middle = nn.Sequential(unit(128, 256, 3, 2), Stage(256, 256, 3))
        self.coarse = nn.Sequential(unit(256, 512, 3, 2), Stage(512, 512), PoolingPyramid(512), unit(512, 256))
        self.up_middle = nn.Sequential(Stage(512, 256, skips=False), unit(256, 128))
        self.up_fine = Stage(256, 128, skips=False)
        self.down = nn.ModuleList(unit(width, width, 3, 2) for width in (128, 256))
        self.down_stages = nn.ModuleList(Stage(width, width, skips=False) for width in (256, 512))
        self.heads = nn.ModuleList(nn.Conv2d(width, 255, 1) for width in (128, 256, 512))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def beside(small: torch.Tensor, large: torch.Tensor) -> torch.Tensor:
            return torch.cat([nn.functional.interpolate(small, scale_factor=2), large], 1)

        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up_middle(beside(coarse, middle))
        levels = [self.up_fine(beside(middle, fine))]
        for down, stage, lateral in zip(self.down, self.down_stages, (middle, coarse), strict=True):
            levels.append(stage(torch.cat([down(levels[-1]), lateral], 1)))
        boxes = [head(level).reshape(x.shape[0], 3, 85, -1) for head, level in zip(self.heads, levels, strict=True)]
        return torch.cat([level.permute(0, 1, 3, 2).reshape(x.shape[0], -1, 85) for level in boxes], 1)
