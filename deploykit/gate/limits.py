"""Every limit that decides whether a result passes.

A measured limit is the worst figure that a healthy model gave, times a headroom. `python -m benchmarks limits` takes
those figures anew, and writes them to `measured.json` and to docs/limits.md. The other limits are stated here, each
with its reason.
"""

import json
from importlib.resources import files
from typing import NamedTuple

from deploykit.core.choices import Precision, TaskName

# The largest accuracy loss allowed by default, in points. Set by judgement: a smaller one keeps more layers in float.
MAX_DROP = 1.0
# NME is about 5 where the other metrics are about 50, so its budget is a tenth of theirs.
MAX_DROP_BY_TASK: dict[str, float] = {TaskName.LANDMARKS: 0.1}

# The tests of single classes. The three thresholds are set by judgement: lower ones would catch milder damage to a
# class, and refuse more healthy INT8 models.
# With labels, a class fails when it loses significantly more than this share of its own score.
CLASS_LOSS = 0.1
# Without labels, the limit on a class's changed cases is this multiple of the limit for all classes together.
CLASS_FACTOR = 3
# That limit is never below this share of the class's cases.
LEAST_CLASS_CHANGE = 0.2
# This is the conventional 5% level. The Bonferroni correction shares it among the classes.
CLASS_SIGNIFICANCE = 0.05

# The allowances for chance in the limits on agreement. Both are set by judgement, and trade false alarms on a few
# images against faults that go unseen on them.
# A share whose true rate is just at its limit fails this often. It is the normal tail beyond three standard errors.
SHARE_SIGNIFICANCE = 0.00135
# The limit on a mean is wider by this many standard errors. The standard deviation is taken to equal the limit.
MEAN_STANDARD_ERRORS = 2

# A pruned model differs from the reference more than an INT8 one that scores the same. So on this many labelled
# images or more, its score replaces those limits on agreement that the score can see. Set by judgement.
FEWEST_IMAGES_TO_REPLACE_AGREEMENT = 30

# The checks of the reference's own score. These are set by judgement, to catch a model that was loaded or fed wrongly
# without refusing one that is merely weak.
# It may fall this share below the score from training. That is twice the tenth by which scoring protocols can differ.
RECORDED_SHORTFALL = 0.2
# It may always fall this many points below, since a share of a low score is within the noise.
LEAST_RECORDED_SHORTFALL = 2.0
# A score below this many points is next to nothing. Guessing among 100 classes scores 1.
NEAR_ZERO_SCORE = 2.0

# With no --max-drop, the user's own metric must score at least this many default budgets, or it is probably not in
# points. Set by judgement: a smaller score could lose a fifth of itself and pass.
LEAST_OWN_SCORE_IN_BUDGETS = 5
# That score may improve by the larger of these. Both are set by judgement, since distillation can bring a small gain.
MOST_GAIN_IN_BUDGETS = 5
MOST_GAIN_SHARE = 0.1

# ONNX Runtime's Sigmoid is off by up to 1.4e-7 near zero, and this is the next power of two.
SIGMOID_ERROR = 2.0**-22
# That error excuses at most this share of a part's range. Set by judgement, so that faint outputs are still checked.
MOST_SIGMOID_ALLOWANCE = 0.01

# This is FP16's machine epsilon. A smaller error says nothing about a build, however small the recorded one was.
DEVIATION_FLOOR = 2.0**-10

# Two preprocessings normalize alike within these tolerances. Set by judgement, to allow for rounded constants.
NORMALIZATION_RTOL = 1e-4
MEAN_ATOL = 1e-6


class Measured(NamedTuple):
    """How a limit follows from the worst figure that a healthy model gave."""

    headroom: float  # The limit is that figure times this.
    meaning: str  # docs/limits.md shows this.


# Each headroom is set by judgement. The figures of agreement stand in for the accuracy budget, so theirs is small. It
# is larger where a figure differs by orders of magnitude between networks, counts rare events, or comes from one model
# or a simulated build.
MEASURED = {
    "fp32.largest_error": Measured(5, "The largest error, as a share of the part's range"),
    "fp32.typical_error": Measured(5, "The same on the median input"),
    "fp16.typical_error": Measured(3, "The largest error on the median input, as a share of the part's range"),
    "fp16.rms_error": Measured(2, "The relative RMS error"),
    "int8.rms_error": Measured(3, "The relative RMS error, where decoded results are compared too"),
    "int8.undecoded_rms_error": Measured(1.25, "The relative RMS error, where it is the only evidence"),
    "fp16.values_changed": Measured(3, "The share of an argmax's answers that change. FP32 has a tenth of this limit"),
    "int8.values_changed": Measured(3, "The share of an argmax's answers that change"),
    "clearly_lost": Measured(6, "The share of detections with nothing near `--conf` on the other side"),
    "score_shift": Measured(2, "The shift in the scores of matched detections"),
    "box_mismatch": Measured(1.5, "One less the mean IoU of matched boxes"),
    "keypoint_drift": Measured(1.5, "The mean drift of keypoints, as a share of the box's diagonal"),
    "worst_keypoint_drift": Measured(2, "The same for the worst keypoint of any class"),
    "top1_changed": Measured(1.5, "The share of top-1 answers that change"),
    "probability_moved": Measured(1.5, "The share of the probability that moves to other classes"),
    "mean_drift": Measured(2, "The mean drift of landmarks, as a share of the inter-ocular distance"),
    "worst_face_drift": Measured(3, "The same for the worst face"),
    "worst_point_drift": Measured(3, "The same for the worst landmark"),
    "fp16.mean_deviation": Measured(3, "A build's deviation on the samples, over the one recorded at the export"),
    "fp16.worst_deviation": Measured(3, "The same for the worst class, coordinate or channel"),
    "int8.mean_deviation": Measured(1.5, "A build's deviation on the samples, over the one recorded at the export"),
    "int8.worst_deviation": Measured(2, "The same for the worst class, coordinate or channel"),
}
# FP32's limit on changed answers is this share of FP16's. Set by judgement, since a tie in FP32 is too rare to measure.
FP32_SHARE_OF_FP16_CHANGES = 0.1
# These are set by judgement, and not measured on real labelled images. The worst class gets twice the limit.
_UNMEASURED = {
    "mask_mismatch": 0.12,  # The masks' mean IoU must be 0.88.
    "worst_mask_mismatch": 0.24,
    "angle_mismatch": 0.05,  # This is 4.5 degrees.
    "worst_angle_mismatch": 0.1,
    "pixels_changed": 0.04,
}
_MEASUREMENTS = json.loads(files(__package__).joinpath("measured.json").read_bytes())
LIMITS: dict[str, float] = _UNMEASURED | {name: entry["limit"] for name, entry in _MEASUREMENTS.items()}


def default_max_drop(task: str) -> float:
    """Returns the task's accuracy budget, in points, for a user who gives no --max-drop."""
    return MAX_DROP_BY_TASK.get(task, MAX_DROP)


def for_precision(precision: Precision, measure: str) -> float | None:
    """Returns the limit on a numeric measure, or None if this precision has no limit on it."""
    if precision is Precision.FP32 and measure == "values_changed":
        return FP32_SHARE_OF_FP16_CHANGES * LIMITS["fp16.values_changed"]
    return LIMITS.get(f"{precision}.{measure}")
