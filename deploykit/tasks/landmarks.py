"""Landmarks: interleaved x and y."""

from collections.abc import Sequence

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.tasks.base import Measure, Task

OUTER_EYE_CORNERS = {98: (60, 72), 68: (36, 45)}  # WFLW and 300-W.
MEAN_DRIFT, WORST_DRIFT = 0.005, 0.02


def face_size(points: Array) -> float:
    """The inter-ocular distance; for an unknown layout, half the diagonal of the points' box, which is close to it."""
    if len(points) in OUTER_EYE_CORNERS:
        left, right = OUTER_EYE_CORNERS[len(points)]
        return float(np.linalg.norm(points[left] - points[right]))
    return float(np.linalg.norm(np.ptp(points, axis=0))) / 2 or 1.0


class Landmarks(Task):
    def decode(self, outputs: Tensors, row: int) -> Array:
        return np.array(self._output(outputs)[row], np.float32).reshape(-1, 2)

    def agreement(self, reference: Sequence[Array], candidate: Sequence[Array]) -> list[Measure]:
        drift = [np.linalg.norm(a - b, axis=1).mean() / face_size(a) for a, b in zip(reference, candidate, strict=True)]
        # The mean of a few faces strays from the mean of many.
        allowance = 1 + 1 / len(drift) ** 0.5 if len(drift) < 20 else 1
        return [
            Measure("mean drift", float(np.mean(drift)), MEAN_DRIFT * allowance),
            Measure("worst drift", float(np.max(drift)), WORST_DRIFT),
        ]
