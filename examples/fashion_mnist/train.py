"""Train the demo's residual CNN on Fashion-MNIST, and write it with its calibration and test samples.

Needs numpy, torch, onnx and the data set (Debian and Ubuntu: dataset-fashion-mnist). Takes a few minutes on one core.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

EPOCHS = 3
BATCH = 100
CALIBRATION_SAMPLES = 512
TEST_SAMPLES = 2000

Bytes = npt.NDArray[np.uint8]


def read_split(folder: Path, split: str) -> tuple[Bytes, Bytes]:
    def read_idx(name: str, header_bytes: int) -> Bytes:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header_bytes).copy()

    images = read_idx(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    return images, read_idx(f"{split}-labels-idx1-ubyte.gz", 8)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def make_model() -> nn.Module:
    """Takes raw grey levels: the first batch normalization learns their scale."""
    return nn.Sequential(
        convolution(1, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        Block(32, 32),
        Block(32, 64, stride=2),
        Block(64, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def train(model: nn.Module, images: Bytes, labels: Bytes) -> None:
    x, y = torch.from_numpy(images), torch.from_numpy(labels).long()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.15, total_steps=EPOCHS * len(x) // BATCH)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows].float()), y[rows]).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Bytes, labels: Bytes) -> float:
    predictions = torch.cat([model(x.float()).argmax(1) for x in torch.from_numpy(images).split(BATCH)])
    return float((predictions.numpy() == labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    args = parser.parse_args()

    torch.manual_seed(0)
    train_images, train_labels = read_split(args.data, "train")
    test_images, test_labels = read_split(args.data, "t10k")
    model = make_model().to(memory_format=torch.channels_last)
    train(model, train_images, train_labels)
    print(f"Top-1 on all {len(test_labels)} test images: {accuracy(model.eval(), test_images, test_labels):.2%}")

    torch.onnx.export(
        model,
        (torch.zeros(1, 1, 28, 28),),
        args.output / "model.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(args.output / "calibration.npz", image=train_images[:CALIBRATION_SAMPLES])
    np.savez_compressed(args.output / "test.npz", image=test_images[:TEST_SAMPLES], labels=test_labels[:TEST_SAMPLES])


if __name__ == "__main__":
    main()
