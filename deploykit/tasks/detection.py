"""Object detection, in the layouts of YOLOv5 and of YOLOv8 onwards, with any masks, keypoints or angles."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploykit.core.options import DEFAULT_IOU
from deploykit.core.record import Array, Tensors
from deploykit.tasks.base import Measure, Scorer, Task, share_of
from deploykit.tasks.boxes import centred, four_corners, overlaps, survivors, upright
from deploykit.tasks.details import DETAILS, masks_in
from deploykit.tasks.findings import Detections, View
from deploykit.tasks.mean_ap import MeanAp

# Ultralytics' validation protocol.
LOWEST_SCORE, MOST_DETECTIONS = 0.001, 300
_MOST_CANDIDATES, _MOST_MATCHED = 3000, 20
# A detection counts as lost or gained only if the other side has nothing within this share of the threshold,
# since any rounding at all tips a few that sit right on it.
_NEAR_THRESHOLD = 0.8
LOST_OR_GAINED, SCORE_SHIFT, BOX_MISMATCH = 0.05, 0.08, 0.1


class Detection(Task):
    metric = "mAP50-95"
    protocol = (
        f"upright boxes, scores from {LOWEST_SCORE}, NMS by class at IoU {DEFAULT_IOU}, "
        f"{MOST_DETECTIONS} boxes, one input size"
    )
    score_parts = ("objectness", "scores")

    def has_findings(self, outputs: Tensors) -> bool:
        return bool(self._scores(self._fields(outputs)).max() >= self.conf)

    def _fields(self, outputs: Tensors, row: int | slice = slice(None)) -> Tensors:
        """Each part of a candidate, with candidates on the last axis but one. Boxes are centres and sizes."""
        parts = (part for part in self.signature.parts if part.axis)
        return {part.name: part.of(outputs).swapaxes(part.axis, 2)[row] for part in parts}

    @staticmethod
    def _scores(fields: Tensors) -> Array:
        return fields["scores"] * fields["objectness"] if "objectness" in fields else fields["scores"]

    def _above(self, fields: Tensors, lowest: float, *, every_class: bool) -> Tensors:
        """The candidates that score above `lowest`, best first, each with one score and one label."""
        gated = "objectness" in fields
        (near,) = ((fields["objectness"][:, 0] if gated else fields["scores"].max(1)) > lowest).nonzero()
        scores = fields["scores"][near] * fields["objectness"][near] if gated else fields["scores"][near]
        index, label = (scores > lowest).nonzero() if every_class else (np.arange(len(near)), scores.argmax(1))
        score = scores[index, label]
        best = (-score).argsort(kind="stable")[: min(np.count_nonzero(score > lowest), _MOST_CANDIDATES)]
        index = near[index[best]]
        found = {name: values[index] for name, values in fields.items() if name != "scores"}
        return found | {
            "scores": score[best],
            "labels": found["labels"][:, 0].astype(int) if "labels" in found else label[best],
        }

    def _distinct(self, found: Tensors, iou: float, angles: Array | None) -> Tensors:
        return _taken(found, survivors(found["boxes"], found["scores"], found["labels"], iou, angles)[:MOST_DETECTIONS])

    def decode(self, outputs: Tensors, row: int) -> Array:
        found = self._above(self._fields(outputs, row), min(LOWEST_SCORE, self.conf / 2), every_class=True)
        # Oriented boxes are judged by the upright ones around them, and their angles by `mismatches`.
        corners = upright(found["boxes"], _angles(found))
        found = self._distinct(found | {"corners": corners, "boxes": centred(corners)}, DEFAULT_IOU, None)
        return np.asarray(np.c_[found["corners"], found["scores"], found["labels"]], np.float32)

    def findings(self, outputs: Tensors, row: int, view: View) -> Detections:
        found = self._above(self._fields(outputs, row), self.conf, every_class=False)
        found = self._distinct(found, self.iou, _angles(found))
        angles, signature = _angles(found), self.signature
        boxes = view.restore(upright(found["boxes"], angles).reshape(-1, 2, 2))
        boxes = np.minimum(np.maximum(boxes, 0), np.array(view.size[::-1], np.float32)).reshape(-1, 4)
        plain = Detections(boxes, found["scores"], found["labels"], signature.names, view.size)
        if angles is not None:
            return replace(plain, angles=angles, corners=view.restore(four_corners(found["boxes"], angles)))
        if signature.keypoints:
            points = found["keypoints"].reshape(-1, *signature.keypoints)
            return replace(plain, keypoints=np.concatenate([view.restore(points[..., :2]), points[..., 2:]], 2))
        if prototypes := signature.part("prototypes"):
            size = signature.inputs[0].size
            return replace(plain, masks=masks_in(boxes, found["masks"], prototypes.of(outputs)[row], size, view))
        return plain

    def mismatches(self, reference: Tensors, candidate: Tensors, row: int) -> list[float]:
        if (detail := DETAILS.get(self.signature.task)) is None:
            return []
        view = View(self.signature.inputs[0].size)
        these, those = (self.findings(outputs, row, view) for outputs in (reference, candidate))
        fit = (overlaps(these.boxes, those.boxes) * (these.classes[:, None] == those.classes))[:_MOST_MATCHED]
        matched = np.flatnonzero(fit.max(1, initial=0) >= 0.5)
        return [detail.apart(these, int(one), those, int(fit[one].argmax())) for one in matched]

    def mismatch_measures(self, mismatches: Sequence[float]) -> list[Measure]:
        detail = DETAILS[self.signature.task]
        return [Measure(detail.measure, float(np.mean(mismatches)), detail.limit * _allowance(len(mismatches)))]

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
        shift, allowance = abs(sign @ (matched - score) / score.sum()), _allowance(len(label))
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

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        wanted, got = self._fields(reference), self._fields(self.aligned(reference, candidate))
        scores, sizes = self._scores(wanted), np.abs(wanted["boxes"][..., 2:]) + 1
        moved = [(wanted["boxes"] - got["boxes"]) / np.tile(sizes, 2)]
        for name in wanted.keys() & {"angles", "keypoints", "masks"}:
            unit = sizes.mean(2, keepdims=True) if name == "keypoints" else 1
            moved.append((wanted[name] - got[name]) / (unit * wanted[name].shape[2] ** 0.5))
        confidence = scores.max(2, keepdims=True)
        total = sum(float(np.square(confidence * each).sum()) for each in moved)
        if part := self.signature.part("prototypes"):
            a, b = part.of(reference), part.of(candidate)
            total += float(np.square(confidence).sum() * np.square(a - b).sum() / (np.square(a).sum() + 1e-30))
        return total + float(np.square(scores - self._scores(got)).sum())


def _taken(fields: Tensors, index: Array) -> Tensors:
    return {name: values[index] for name, values in fields.items()}


def _angles(found: Tensors) -> Array | None:
    return found["angles"][:, 0] if "angles" in found else None


def _allowance(cases: int) -> float:
    """A mean of few cases strays further."""
    return float(1 + 2 / cases**0.5)
