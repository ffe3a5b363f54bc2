"""Object detection, in the layouts of YOLOv5 and of YOLOv8 onwards."""

from collections.abc import Sequence

import cv2
import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.tasks.base import Mark, Measure, Scorer, Task, share_of
from deploykit.tasks.mean_ap import MeanAp, overlaps

# Ultralytics' validation protocol.
LOWEST_SCORE, NMS_IOU, MOST_DETECTIONS = 0.001, 0.7, 300
_MOST_CANDIDATES = 3000
# A detection counts as lost or gained only if the other side has nothing within this share of the threshold,
# since any rounding at all tips a few that sit right on it.
_NEAR_THRESHOLD = 0.8
LOST_OR_GAINED, SCORE_SHIFT, BOX_MISMATCH = 0.05, 0.08, 0.1


class Detection(Task):
    metric = "mAP50-95"
    protocol = f"scores from {LOWEST_SCORE}, NMS by class at IoU {NMS_IOU}, {MOST_DETECTIONS} boxes, one input size"
    score_parts = ("objectness", "scores")

    def has_findings(self, outputs: Tensors) -> bool:
        return bool(self._candidates(outputs)[1].max() >= self.conf)

    def _candidates(self, outputs: Tensors) -> tuple[Array, Array]:
        """Centres and sizes, and class scores, as `[batch, candidate, field]`."""
        parts = {part.name: np.moveaxis(part.of(outputs), part.axis, 2) for part in self.signature.parts}
        return parts["boxes"], parts["scores"] * parts["objectness"] if "objectness" in parts else parts["scores"]

    def decode(self, outputs: Tensors, row: int) -> Array:
        boxes, scores = (
            each[0] for each in self._candidates({name: out[row : row + 1] for name, out in outputs.items()})
        )
        index, label = np.nonzero(scores > min(LOWEST_SCORE, self.conf * _NEAR_THRESHOLD))
        best = np.argsort(-scores[index, label], kind="stable")[:_MOST_CANDIDATES]
        index, label = index[best], label[best]
        centre, size, score = boxes[index, :2], boxes[index, 2:], scores[index, label]
        kept = cv2.dnn.NMSBoxesBatched(
            np.c_[centre - size / 2, size].tolist(), score.tolist(), label.tolist(), 0, NMS_IOU
        )
        rows = np.c_[centre - size / 2, centre + size / 2, score, label].astype(np.float32)
        return np.asarray(rows[np.array(kept, int)[:MOST_DETECTIONS]])

    def _answers(self, these: Sequence[Array], those: Sequence[Array]) -> Array:
        """A row for each confident detection: its class and score, the best score that the other side has there, and
        the score and overlap of the other side's closest box."""
        rows = []
        for own, other in zip(these, those, strict=True):
            own, other = own[own[:, 4] >= self.conf], np.r_[np.zeros((1, 6)), other]
            fit = overlaps(own, other) * (own[:, 5:6] == other[:, 5])
            best = ((fit >= 0.5) * other[:, 4]).max(1)
            closest = (fit * np.minimum(other[:, 4] / own[:, 4:5] * 2, 1)).argmax(1)  # A faint box is no match.
            rows.append(np.c_[own[:, 5], own[:, 4], best, other[closest, 4], fit[np.arange(len(own)), closest]])
        return np.concatenate(rows)

    def agreement(self, reference: Sequence[Array], candidate: Sequence[Array]) -> list[Measure]:
        forward, backward = self._answers(reference, candidate), self._answers(candidate, reference)
        label, score, best, matched, fit = np.concatenate([forward, backward]).T
        if not len(label):
            return []
        missed = best < self.conf * _NEAR_THRESHOLD
        by_class = (
            share_of(f"{self.class_name(each)} lost or gained", missed[label == each], 4 * LOST_OR_GAINED)
            for each in np.unique(label)
        )
        # Asking both ways cancels the luck of the detections that only just pass the threshold.
        sign = np.r_[np.ones(len(forward)), -np.ones(len(backward))]
        shift, allowance = abs(sign @ (matched - score) / score.sum()), 1 + 2 / len(label) ** 0.5
        return [
            share_of(f"detections lost or gained at {self.conf:g}", missed, LOST_OR_GAINED),
            Measure("shift in scores", shift, SCORE_SHIFT * allowance),
            Measure("box mismatch (1 - IoU)", 1 - fit.mean(), BOX_MISMATCH * allowance),
            max(by_class, key=lambda measure: measure.value / measure.limit)._replace(minor=True),
        ]

    def scorer(self, decoded: Sequence[Array], labels: Sequence[Array]) -> Scorer:
        return MeanAp(decoded, labels)

    def class_scores(self, decoded: Sequence[Array], labels: Sequence[Array]) -> dict[int, float]:
        return MeanAp(decoded, labels).by_class(np.ones(len(labels)))

    def marks(self, decoded: Array) -> list[Mark]:
        rows = decoded[decoded[:, 4] >= self.conf].tolist()
        return [
            Mark(x, y, max(right - x, 1), max(bottom - y, 1), f"{self.class_name(label)} {score:.2f}")
            for x, y, right, bottom, score, label in rows
        ]

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        candidate = self.aligned(reference, candidate)
        (boxes, scores), (other_boxes, other_scores) = self._candidates(reference), self._candidates(candidate)
        confidence = scores.max(2, keepdims=True)
        moved = (boxes - other_boxes) / np.tile(np.abs(boxes[..., 2:]) + 1, 2)
        return float(np.square(scores - other_scores).sum() + np.square(confidence * moved).sum())
