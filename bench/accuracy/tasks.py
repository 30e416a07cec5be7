"""For each third-party model: calibration samples, other samples to evaluate on, and what its user would check."""

import itertools
import random
import wave
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import detections
import numpy as np
from measure import Array, Tensors, run_onnxruntime, top1
from PIL import Image, ImageDraw, ImageFont, ImageOps


@dataclass(frozen=True)
class Verdict:
    text: str
    holds: bool
    harmed: bool = False  # Clearly so: by more than rounding alone does to results that were close.


@dataclass(frozen=True)
class Task:
    calibration: list[Tensors]  # Empty for a model that is already quantized.
    evaluation: list[Tensors]
    judge: Callable[[Tensors, Tensors], Verdict]  # Takes the original's outputs, then the quantized model's.
    min_int8_share: float = 0.0
    states: Mapping[str, str] = field(default_factory=dict)  # Outputs that are the next sample's inputs.
    like_calibration: list[Tensors] = field(default_factory=list)  # Other samples, if `evaluation` is of another kind.


def feeds(name: str, samples: Iterable[Array]) -> list[Tensors]:
    return [{name: np.ascontiguousarray(sample[None], np.float32)} for sample in samples]


def only(outputs: Tensors) -> Array:
    (value,) = outputs.values()
    return value


def photographs(data: Path, split: str, count: int) -> list[Path]:
    lines = (data / "imagenet" / f"{split}.txt").read_text().splitlines()
    return [data / "imagenet" / split / line.split()[0] for line in lines[:count]]


def read_records(path: Path, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Samples and labels from records of one label byte and the sample's bytes."""
    records = np.fromfile(path, np.uint8).reshape(-1, 1 + int(np.prod(shape)))
    return records[:, 1:].reshape(-1, *shape), records[:, 0]


def judge_classes(labels: Array, allowed_points: float, reference: Tensors, actual: Tensors) -> Verdict:
    before, after = top1(only(reference), labels), top1(only(actual), labels)
    points = round(100 * (before - after), 6)
    harmed = points > max(2 * allowed_points, 150 / len(labels))
    return Verdict(f"top-1 {after:.2%} (was {before:.2%})", abs(points) <= allowed_points, harmed)


def judge_boxes(
    decode: Callable[[Tensors], list[list[detections.Detection]]], threshold: float, reference: Tensors, actual: Tensors
) -> Verdict:
    """Any rounding moves a score that lies at the threshold across it, so only boxes 0.1 above it must match."""
    before, after = decode(reference), decode(actual)
    lost, added = detections.unmatched(before, after), detections.unmatched(after, before)
    clear = sum(detection.score >= threshold + 0.1 for detection in lost + added)
    total = sum(map(len, before))
    text = f"{total - len(lost)} of {total} boxes, {len(added)} new; {clear} clear changes"
    return Verdict(text, clear == 0, clear > 0.03 * total)


def detector_inputs(
    data: Path, folder: str, name: str, size: tuple[int, int], convert: Callable[[Array], Array]
) -> tuple[list[Tensors], list[Tensors]]:
    def load(paths: list[Path]) -> list[Tensors]:
        images = (Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR) for path in paths)
        return feeds(name, (convert(np.asarray(image, np.float32)).transpose(2, 0, 1) for image in images))

    own_samples = sorted((data / "models" / folder).glob("*.jpg"))
    return load(photographs(data, "calib", 256)), load(own_samples + photographs(data, "val", 200))


def ultraface_rfb320(data: Path) -> Task:
    inputs = detector_inputs(data, "ultraface_rfb320", "input", (320, 240), lambda rgb: (rgb - 127) / 128)
    judge = partial(judge_boxes, detections.ultraface_faces, detections.FACE_THRESHOLD)
    return Task(*inputs, judge, min_int8_share=0.8)


def fastestdet(data: Path) -> Task:
    inputs = detector_inputs(data, "fastestdet", "input.1", (352, 352), lambda rgb: rgb[..., ::-1] / 255)
    judge = partial(judge_boxes, detections.fastestdet_objects, detections.OBJECT_THRESHOLD)
    return Task(*inputs, judge, min_int8_share=0.8)


def espcn_x3(data: Path) -> Task:
    """The photographs are too small to be the 672 x 672 truth, so each truth is a mosaic of nine."""

    def mosaics(split: str, count: int) -> list[Image.Image]:
        tiles = [
            ImageOps.fit(Image.open(path).convert("L"), (224, 224)) for path in photographs(data, split, 9 * count)
        ]
        grids = np.stack(tiles).reshape(count, 3, 3, 224, 224).transpose(0, 1, 3, 2, 4)
        return [Image.fromarray(grid.reshape(672, 672)) for grid in grids]

    def shrunk(images: list[Image.Image]) -> list[Tensors]:
        return feeds("input", (np.asarray(image.reduce(3))[None] / 255 for image in images))

    truths = mosaics("val", 16)

    def psnr(outputs: Tensors) -> float:
        return float(-10 * np.log10(np.square(only(outputs)[:, 0].clip(0, 1) - np.stack(truths) / 255).mean()))

    def judge(reference: Tensors, actual: Tensors) -> Verdict:
        before, after = psnr(reference), psnr(actual)
        return Verdict(f"PSNR {after:.2f} dB (was {before:.2f})", after >= before - 0.2, after < before - 0.4)

    return Task(shrunk(mosaics("calib", 48)), shrunk(truths), judge, min_int8_share=0.8)


def render_line(text: str, rng: random.Random) -> Array:
    """3 x 32 x W in -1..1: dark text on a light ground, in random colours and size."""
    font = ImageFont.load_default(rng.randint(19, 25))
    ink, ground = (tuple(rng.randint(*levels) for _ in range(3)) for levels in ((0, 90), (170, 255)))
    image = Image.new("RGB", (int(font.getlength(text)) + 12, 32), ground)
    ImageDraw.Draw(image).text((6, 16), text, ink, font, anchor="lm")
    return np.asarray(image).transpose(2, 0, 1) / 127.5 - 1


def ppocr_rec_en(data: Path) -> Task:
    """Calibrates on lines of their own widths, and evaluates on other words, padded to one width as PaddleOCR does."""
    rng = random.Random(0)
    classes = (data / "imagenet/classes.txt").read_text().splitlines()
    names = sorted({line.split(maxsplit=2)[2].split(",")[0] for line in classes})
    words = rng.sample([name for name in names if len(name) <= 14], 456)
    texts = [rng.choice([word, word.title(), word.upper(), f"{word} {rng.randint(0, 9999)}"]) for word in words]
    lines = [render_line(text, rng) for text in texts]
    truths = texts[256:]
    width = max(line.shape[-1] for line in lines)
    padded = [np.pad(line, ((0, 0), (0, 0), (0, width - line.shape[-1]))) for line in lines[256:]]
    alphabet = ["", *(data / "models/ppocr_rec_en/en_dict.txt").read_text().splitlines(), " "]

    def read(outputs: Tensors) -> Array:
        best = only(outputs).argmax(-1)
        return np.array(["".join(alphabet[i] for i, _ in itertools.groupby(steps)).strip() for steps in best])

    def judge(reference: Tensors, actual: Tensors) -> Verdict:
        before, after = read(reference), read(actual)
        same, right, was_right = (int(np.sum(a == b)) for a, b in ((after, before), (after, truths), (before, truths)))
        text = f"{same} of {len(truths)} lines the same; {right} right (was {was_right})"
        return Verdict(text, same >= 0.98 * len(truths), same < 0.96 * len(truths))

    return Task(feeds("x", lines[:256]), feeds("x", padded), judge, like_calibration=feeds("x", lines[256:] + padded))


def speech_segments(probabilities: Array) -> Array:
    """The frames at which speech starts and stops, with Silero's thresholds."""
    edges: list[int] = []
    for frame, probability in enumerate(probabilities.ravel()):
        speaking = len(edges) % 2 == 1
        if probability < 0.35 if speaking else probability >= 0.5:
            edges.append(frame)
    return np.array(edges)


def silero_vad_16k(data: Path) -> Task:
    """Calibrates on the first half of the recording, with the float model's states, and streams the second half."""
    folder = data / "models/silero_vad_16k"
    with wave.open(str(folder / "sample.wav")) as recording:
        sound = np.frombuffer(recording.readframes(recording.getnframes()), np.int16) / 32768
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512]
    start: Tensors = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000, np.int64)}
    stream = [feed | start for feed in feeds("input", frames)]
    first, second = stream[: len(stream) // 2], stream[len(stream) // 2 :]
    states = {"stateN": "state"}
    for feed, previous in zip(first[1:], run_onnxruntime(folder / "model.onnx", first, states), strict=False):
        feed["state"] = previous["stateN"]

    def judge(reference: Tensors, actual: Tensors) -> Verdict:
        before, after = speech_segments(reference["output"]), speech_segments(actual["output"])
        if len(before) != len(after):
            return Verdict(f"{(len(after) + 1) // 2} segments (was {(len(before) + 1) // 2})", holds=False, harmed=True)
        shift = int(np.abs(before - after).max())
        return Verdict(f"the same {(len(after) + 1) // 2} segments, within {32 * shift} ms", shift <= 1)

    return Task(first, second, judge, states=states)


def resnet8_cifar10(data: Path) -> Task:
    images, labels = read_records(data / "cifar10/test_batch.bin", (3, 32, 32))
    judge = partial(judge_classes, labels[200:], 0.5)
    return Task(feeds("input_1", images[:200]), feeds("input_1", images[200:]), judge, min_int8_share=0.8)


def mnist_cntk(data: Path) -> Task:
    """The 30 handwritten digits are all kept for evaluation, so it calibrates on printed ones."""
    rng = random.Random(0)

    def render_digit(digit: int) -> Array:
        image = Image.new("L", (28, 28))
        font = ImageFont.load_default(rng.randint(20, 27))
        ImageDraw.Draw(image).text((14, 14), str(digit), 255, font, anchor="mm", stroke_width=rng.randint(0, 1))
        return np.asarray(image.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR))[None] / 255

    images, labels = read_records(data / "models/mnist_cntk/test.bin", (1, 28, 28))
    printed = feeds("Input3", (render_digit(i % 10) for i in range(700)))
    judge = partial(judge_classes, labels, 0.5)
    return Task(printed[:200], feeds("Input3", images / 255), judge, like_calibration=printed[200:])


def kws_dscnn_qdq(data: Path) -> Task:
    features, labels = read_records(data / "models/kws_dscnn_qdq/test.bin", (490,))
    real = (features.view(np.int8).astype(np.float32) - 83) * 0.5847029
    return Task([], feeds("input_1", real), partial(judge_classes, labels, 0.3))


TASKS = {
    prepare.__name__: prepare
    for prepare in (
        resnet8_cifar10,
        mnist_cntk,
        ultraface_rfb320,
        fastestdet,
        espcn_x3,
        ppocr_rec_en,
        silero_vad_16k,
        kws_dscnn_qdq,
    )
}
