"""Decoding three detectors' outputs into boxes, and matching one model's boxes with another's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from measure import Array, Tensors

FACE_THRESHOLD = 0.7
OBJECT_THRESHOLD = 0.65
DETR_THRESHOLD = 0.8
MATCH_OVERLAP = 0.5


@dataclass(frozen=True)
class Detection:
    box: Array  # Left, top, right, bottom, as fractions of the image.
    score: float
    label: int


def overlap(a: Detection, b: Detection) -> float:
    """Intersection over union; 0 for different classes."""
    if a.label != b.label:
        return 0.0
    shared = np.clip(np.minimum(a.box[2:], b.box[2:]) - np.maximum(a.box[:2], b.box[:2]), 0, None).prod()
    union = (a.box[2:] - a.box[:2]).prod() + (b.box[2:] - b.box[:2]).prod() - shared
    return float(shared / union) if union > 0 else 0.0


def select(boxes: Array, scores: Array, labels: Array, threshold: float, max_overlap: float) -> list[Detection]:
    """Non-maximum suppression of the candidates that reach the threshold."""
    kept: list[Detection] = []
    for i in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= threshold)]:
        candidate = Detection(boxes[i], float(scores[i]), int(labels[i]))
        if all(overlap(candidate, other) <= max_overlap for other in kept):
            kept.append(candidate)
    return kept


def ultraface_faces(outputs: Tensors) -> list[list[Detection]]:
    return [
        select(boxes, scores[:, 1], np.zeros(len(boxes)), FACE_THRESHOLD, max_overlap=0.3)
        for boxes, scores in zip(outputs["boxes"], outputs["scores"], strict=True)
    ]


def fastestdet_objects(outputs: Tensors) -> list[list[Detection]]:
    """Each cell of the grid holds objectness, the centre's offset, the size and the class probabilities."""
    (grids,) = outputs.values()
    side = grids.shape[-1]
    cells = np.stack(np.meshgrid(np.arange(side), np.arange(side))).reshape(2, -1)
    images = []
    for grid in grids.reshape(len(grids), -1, side * side):
        centres = (cells + np.tanh(grid[1:3])) / side
        half_sizes = 0.5 / (1 + np.exp(-grid[3:5]))
        boxes = np.concatenate([centres - half_sizes, centres + half_sizes]).T
        scores = grid[0].clip(0) ** 0.6 * grid[5:].max(0).clip(0) ** 0.4
        images.append(select(boxes, scores, grid[5:].argmax(0), OBJECT_THRESHOLD, max_overlap=0.45))
    return images


def detr_objects(outputs: Tensors) -> list[list[Detection]]:
    """Each query gives a centre, a size and the logits of the classes, of which the last is "no object"."""
    images = []
    for logits, boxes in zip(outputs["logits"], outputs["pred_boxes"], strict=True):
        chances = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
        corners = np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], axis=1)
        images.append(select(corners, chances.max(1), chances.argmax(1), DETR_THRESHOLD, max_overlap=1))
    return images


def unmatched(wanted: Sequence[list[Detection]], found: Sequence[list[Detection]]) -> list[Detection]:
    """The detections of `wanted` that have no counterpart in the same image of `found`."""
    return [
        detection
        for image, others in zip(wanted, found, strict=True)
        for detection in image
        if all(overlap(detection, other) < MATCH_OVERLAP for other in others)
    ]
