"""The samples and tasks of the models that export_hard.py writes, in the form of tasks.py."""

import wave
from functools import partial
from pathlib import Path

import detections
import imagenet
import numpy as np
from measure import Tensors, top1
from PIL import Image
from tasks import Task, Verdict, feeds, judge_boxes, only, photographs


def judge_agreement(least: float, reference: Tensors, actual: Tensors) -> Verdict:
    same = top1(only(actual), only(reference).argmax(-1))
    return Verdict(f"{same:.1%} agree", same >= least)


def crops(data: Path, split: str, count: int) -> list[Tensors]:
    return [{"x": imagenet.load_image(path)} for path in photographs(data, split, count)]


def mobilenet_v3(data: Path) -> Task:
    return Task(crops(data, "calib", 256), crops(data, "val", 1000), partial(judge_agreement, 0.98))


def dinov2_small(data: Path) -> Task:
    def judge(reference: Tensors, actual: Tensors) -> Verdict:
        before, after = only(reference)[:, 0], only(actual)[:, 0]
        cosine = ((before * after).sum(1) / np.linalg.norm(before, axis=1) / np.linalg.norm(after, axis=1)).mean()
        return Verdict(f"class token's cosine {cosine:.4f}", cosine >= 0.99)

    return Task(crops(data, "calib", 64), crops(data, "val", 64), judge)


def wav2vec2_base(data: Path) -> Task:
    """Overlapping clips of two seconds: from the first half of one recording to calibrate, and from the second."""
    with wave.open(str(data / "models/silero_vad_16k/sample.wav")) as recording:
        sound = np.frombuffer(recording.readframes(recording.getnframes()), np.int16)

    def clips(half: int, hop: int) -> list[Tensors]:
        windows = np.lib.stride_tricks.sliding_window_view(np.array_split(sound, 2)[half], 32000)[::hop]
        return feeds("x", ((window - window.mean()) / window.std() for window in windows))

    return Task(clips(0, 2030), clips(1, 4100), partial(judge_agreement, 0.98))


def detr_resnet50(data: Path) -> Task:
    def squares(split: str, count: int) -> list[Tensors]:
        paths = photographs(data, split, count)
        images = (Image.open(path).convert("RGB").resize((384, 384), Image.Resampling.BILINEAR) for path in paths)
        pixels = ((np.asarray(image) / 255 - imagenet.MEAN) / imagenet.DEVIATION for image in images)
        return feeds("x", (image.transpose(2, 0, 1) for image in pixels))

    judge = partial(judge_boxes, detections.detr_objects, detections.DETR_THRESHOLD)
    return Task(squares("calib", 64), squares("val", 48), judge)


EXPORTED = {task.__name__: task for task in (mobilenet_v3, dinov2_small, wav2vec2_base, detr_resnet50)}
