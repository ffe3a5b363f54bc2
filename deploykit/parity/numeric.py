"""The error in each part of an output, over a stream of batches. Pixel coordinates cannot hide wrong scores."""

import math
from dataclasses import dataclass

import numpy as np

from deploykit.core.options import Precision
from deploykit.core.record import Array
from deploykit.tasks.base import Measure

# The largest error as a share of the part's range, and the root-mean-square error as a share of the part's own.
LARGEST_ERROR = {Precision.FP32: 2e-4, Precision.FP16: 0.1}
RMS_ERROR = {Precision.FP16: 0.02, Precision.INT8: 0.3}


@dataclass
class PartError:
    name: str
    largest: float = 0
    low: float = 0
    high: float = 0
    squared_error: float = 0
    squared_value: float = 0

    def add(self, reference: Array, candidate: Array) -> None:
        if reference.size:
            error = np.abs(np.subtract(reference, candidate, dtype=np.float32))
            self.largest = max(self.largest, float(error.max()))
            self.low, self.high = min(self.low, float(reference.min())), max(self.high, float(reference.max()))
            self.squared_error += float(np.square(error, dtype=float).sum())
            self.squared_value += float(np.square(reference, dtype=float).sum())

    def measures(self, precision: Precision) -> list[Measure]:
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
