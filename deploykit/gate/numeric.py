"""Measures the error in the output tensors, over a stream of batches.

Each part of an output is measured against its own range, so that boxes in pixels cannot hide wrong scores.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator

import numpy as np

from deploykit.core.choices import Precision
from deploykit.core.record import Array
from deploykit.gate import agreement, limits
from deploykit.gate.checks import Reading
from deploykit.gate.policy import Policy
from deploykit.tasks.measures import Share, counts_of

# Set by judgement. The logit of a much fainter score would magnify the error of a runtime's Sigmoid, so this is added
# to each score first. A larger value would hide more of the differences between faint scores.
_FAINTEST_SCORE = 5e-4


def logits(scores: Array) -> Array:
    """Returns the inverse of a Sigmoid, smoothed so that it is finite at 0 and 1."""
    scores = np.clip(scores, 0, 1)
    return np.asarray(np.log((scores + _FAINTEST_SCORE) / (1 - scores + _FAINTEST_SCORE)))


class PartError:
    """Adds up the errors in a part whose values are magnitudes, such as boxes or scores."""

    def __init__(self, name: str, policy: Policy) -> None:
        self._name = name
        self._policy = policy
        self._values_compared = 0
        self._values_beyond_tolerance = 0
        self._largest_error_by_batch: list[float] = []
        self._sum_of_squared_errors = 0.0
        self._sum_of_squared_values = 0.0
        # These bound the reference's values. The range always includes zero.
        self._lowest = 0.0
        self._highest = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        if not expected.size:
            return
        errors = np.abs(np.subtract(expected, actual, dtype=np.float32))
        self._values_compared += expected.size
        self._largest_error_by_batch.append(float(errors.max()))
        self._sum_of_squared_errors += float(np.square(errors, dtype=float).sum())
        self._sum_of_squared_values += float(np.square(expected, dtype=float).sum())
        self._lowest = min(self._lowest, float(expected.min()))
        self._highest = max(self._highest, float(expected.max()))
        if self._policy.has_tolerance:
            atol = self._policy.atol or 0
            rtol = self._policy.rtol or 0
            allowed = atol + rtol * np.abs(expected, dtype=np.float32)
            self._values_beyond_tolerance += int((errors > allowed).sum())

    def readings(self, *, has_predictions: bool) -> Iterator[Reading]:
        """Yields each measure that this precision limits. `has_predictions` says if predictions are compared too."""
        if self._policy.has_tolerance:
            name = "values beyond --atol and --rtol"
            yield self._reading("beyond_tolerance", name, self._values_beyond_tolerance, limit=0)
            return
        value_range = self._highest - self._lowest
        batch_errors = self._largest_error_by_batch or [0]
        yield from self._if_limited("largest_error", "largest error", _ratio(max(batch_errors), value_range))

        # Attention can swing one query on one image a long way. A fault shows on most inputs, or in the RMS error.
        typical_error = _ratio(statistics.median_low(batch_errors), value_range)
        yield from self._if_limited("typical_error", "largest error on the median input", typical_error)

        rms_error = math.sqrt(_ratio(self._sum_of_squared_errors, self._sum_of_squared_values))
        is_only_evidence = self._policy.precision is Precision.INT8 and not has_predictions
        yield from self._if_limited("undecoded_rms_error" if is_only_evidence else "rms_error", "RMS error", rms_error)

    def _if_limited(self, measure: str, name: str, value: float) -> Iterator[Reading]:
        limit = limits.for_precision(self._policy.precision, measure)
        if limit is not None:
            yield self._reading(measure, name, value, limit + self._sigmoid_allowance)

    @property
    def _sigmoid_allowance(self) -> float:
        """The share of the range that a Sigmoid's own error explains. It is large only if all the values are faint."""
        could_be_sigmoid = self._lowest == 0 and 0 < self._highest <= 1
        if not could_be_sigmoid:
            return 0
        return min(limits.SIGMOID_ERROR / self._highest, limits.MOST_SIGMOID_ALLOWANCE)

    def _reading(self, measure: str, name: str, value: float, limit: float) -> Reading:
        part_id = self._name.replace(" ", "_")
        return Reading(f"{measure}.{part_id}", f"{self._name}: {name}", value, limit, self._values_compared)


class PartChanges:
    """Counts the values that change in a discrete part, whose values name classes or places as an argmax's do."""

    def __init__(self, name: str, policy: Policy) -> None:
        self._name = name
        self._policy = policy
        # Both are counted for each value that the reference gives.
        self._changed: Counter[int] = Counter()
        self._cases: Counter[int] = Counter()

    def add(self, expected: Array, actual: Array) -> None:
        self._changed += counts_of(expected[expected != actual])
        self._cases += counts_of(expected)

    def readings(self) -> list[Reading]:
        """Returns the share of values that changed, among all of them and for the value that changed most often."""
        share = Share("values_changed", f"{self._name}: the share of values that changed", self._changed, self._cases)
        precision = Precision.INT8 if self._policy.is_approximate else self._policy.precision
        rate = limits.for_precision(precision, share.id)
        assert rate is not None, "every precision has a limit on changed values"
        readings = agreement.share_readings(share, rate, rate, class_name=lambda value: f"the value {value}")
        return [reading._replace(id=f"{reading.id}.{self._name}") for reading in readings]


def _ratio(error: float, size: float) -> float:
    """Returns `error / size`. Against a size of zero, any error at all is infinite."""
    if size:
        return error / size
    return math.inf if error else 0
