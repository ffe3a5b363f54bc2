"""Says what speedup or effort would probably pass, after the gate has refused a pruned model."""

import math
from collections.abc import Iterable

import numpy as np

from deploykit.core.checks import Check
from deploykit.core.errors import counted
from deploykit.gate.accuracy import LOSS_CHECKS
from deploykit.passes.prune.results import Pruning

# These are set by judgement.
_MARGIN = 0.7  # The advice aims at this share of each limit, since the loss is noisy.
_SPEEDUP_STEP = 0.05
_CURABLE_BY_EFFORT = 1.5  # More distillation rarely cuts the error by a larger factor than this.
_MORE_EFFORT = 4


def with_advice(pruning: Pruning, checks: Iterable[Check]) -> Pruning:
    """Returns the record with its advice, if these checks of the exported model failed by how much it lost."""
    excess = _excess_error(checks)
    if excess is None:
        return pruning
    speedup = _speedup_with(pruning, _MARGIN / excess)
    if speedup > 1:
        advice = f"--speedup {speedup:g} would probably pass."
    else:
        advice = "No speedup is likely to pass at this --max-drop."
    if excess <= _CURABLE_BY_EFFORT:
        effort = max(_MORE_EFFORT * pruning.effort, 1)
        advice += f" --effort {effort:g} may be enough for --speedup {pruning.speedup:g}, and reuses this run's work."
    advice += f" It has learned from {counted(pruning.images, 'image')}."
    advice += " More images would help. Name them with --calib; they need no labels."
    return pruning.model_copy(update={"advice": advice})


def _excess_error(checks: Iterable[Check]) -> float | None:
    """Returns how many times too large the squared output error is, or None if no failure comes from its size.

    A score falls about in proportion to that error, and a measure of agreement grows with its root.
    """
    excesses = []
    for check in checks:
        if not check.passed and check.compared and check.limit > 0:
            is_of_score = check.id.split(".")[1] in LOSS_CHECKS
            excesses.append((check.value / check.limit) ** (1 if is_of_score else 2))
    return max(excesses, default=None)


def _speedup_with(pruning: Pruning, share_of_error: float) -> float:
    """Returns the speedup at which the rounds of pruning had this share of their last error, rounded down."""
    speedups = [1, *(each.speedup for each in pruning.rounds)]
    errors = np.maximum.accumulate([0, *(each.error for each in pruning.rounds)])
    speedup = min(float(np.interp(share_of_error * errors[-1], errors, speedups)), pruning.speedup - _SPEEDUP_STEP)
    return round(math.floor(speedup / _SPEEDUP_STEP + 1e-9) * _SPEEDUP_STEP, 2)
