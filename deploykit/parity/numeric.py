"""The error in each part of an output, over a stream of batches. Pixel coordinates cannot hide wrong scores."""

import math
from dataclasses import dataclass

import numpy as np

from deploykit.core.options import Limits, Precision
from deploykit.core.record import Array
from deploykit.tasks.base import Measure

# The largest error as a share of the part's range, and the root-mean-square error as a share of the part's own.
LARGEST_ERROR = {Precision.FP32: 2e-4, Precision.FP16: 0.1}
RMS_ERROR = {Precision.FP16: 0.02, Precision.INT8: 0.3}
_FAINTEST_SCORE = 5e-4  # Below this, a runtime's Sigmoid is too coarse to give the logit back.


def logits(scores: Array) -> Array:
    scores = np.clip(scores, 0, 1)
    return np.asarray(np.log((scores + _FAINTEST_SCORE) / (1 - scores + _FAINTEST_SCORE)))


@dataclass
class PartError:
    name: str
    limits: Limits
    largest: float = 0
    low: float = 0
    high: float = 0
    squared_error: float = 0
    squared_value: float = 0
    beyond_tolerance: int = 0

    def add(self, reference: Array, candidate: Array) -> None:
        if not reference.size:
            return
        error = np.abs(np.subtract(reference, candidate, dtype=np.float32))
        self.largest = max(self.largest, float(error.max()))
        self.low, self.high = min(self.low, float(reference.min())), max(self.high, float(reference.max()))
        self.squared_error += float(np.square(error, dtype=float).sum())
        self.squared_value += float(np.square(reference, dtype=float).sum())
        if self.limits.elementwise:
            allowed = (self.limits.atol or 0) + (self.limits.rtol or 0) * np.abs(reference, dtype=np.float32)
            self.beyond_tolerance += int((error > allowed).sum())

    def measures(self, precision: Precision) -> list[Measure]:
        if self.limits.elementwise:
            return [Measure(f"{self.name}: values beyond --atol and --rtol", self.beyond_tolerance, 0)]
        figures = (
            ("largest error", _ratio(self.largest, self.high - self.low), LARGEST_ERROR),
            ("RMS error", math.sqrt(_ratio(self.squared_error, self.squared_value)), RMS_ERROR),
        )
        return [
            Measure(f"{self.name}: {what}", value, limits[precision])
            for what, value, limits in figures
            if precision in limits
        ]


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else math.inf if error else 0
