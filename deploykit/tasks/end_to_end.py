"""Detectors whose graph picks its best candidates itself, and gives a fixed number of rows.

Rounding changes the order of those rows, and which weak ones make the list. So they must be matched first.
"""

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.tasks.base import Pair
from deploykit.tasks.boxes import to_corners
from deploykit.tasks.candidate_boxes import LOWEST_SCORE, scores_of
from deploykit.tasks.detection import Detection

# These are set by judgement. Lower factors compare more rows, but risk blaming a model for a row that rounding dropped.
_CLEAR_LEAD = 1.5  # A row is surely on both lists if its score is this many times the last row's.
_LIKELY_LEAD = 4  # It probably is if its lead over the last row is this many times the scores' rounding error.
_CLASS_PENALTY = 1e-3  # This many pixels are added for another class, which only breaks ties between equal boxes.
_MOST_ROWS = 1000  # Only so many of the best rows are compared, since each is held against all of the other side's.


class EndToEndDetection(Detection):
    """A detector with an NMS-free head, such as YOLOv10's or RT-DETR's, or one that was exported with `--top-k`."""

    def is_discrete(self, part: Part) -> bool:
        return part.name == "labels"

    def paired_parts(self, reference: Tensors, candidate: Tensors) -> dict[str, Pair]:
        parts = super().paired_parts(*self._matched_outputs(reference, candidate))
        if "labels" not in parts:
            return parts

        # Among weak rows, a head that keeps each box's best class has too many close calls.
        wanted_scores, _ = parts["scores"]
        is_confident = (wanted_scores >= min(self.conf, wanted_scores.max(initial=0))).ravel()
        wanted_classes, got_classes = parts["labels"]
        parts["labels"] = (wanted_classes.ravel()[is_confident], got_classes.ravel()[is_confident])

        # Once they are sorted, all the scores can be compared, whichever rows they belong to.
        parts["scores"] = (self._sorted_scores(reference), self._sorted_scores(candidate))
        return parts

    def _sorted_scores(self, outputs: Tensors) -> Array:
        return np.sort(self._fields(outputs)["scores"], 1)

    def _paired_fields(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        return super()._paired_fields(*self._matched_outputs(reference, candidate))

    def _matched_outputs(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        """Returns both sides' outputs with only the rows that can be compared, as if they were of one image."""
        images = range(len(self._first_output(reference)))
        pairs = [_matched_rows(self._fields(reference, image), self._fields(candidate, image)) for image in images]
        wanted_rows, got_rows = zip(*pairs, strict=True)
        return self._with_only(wanted_rows, reference), self._with_only(got_rows, candidate)

    def _with_only(self, rows_by_image: tuple[Array, ...], outputs: Tensors) -> Tensors:
        picked = dict(outputs)
        for name in {part.output for part in self._field_parts}:
            images = zip(outputs[name], rows_by_image, strict=True)
            picked[name] = np.concatenate([values[rows] for values, rows in images])[None]
        return picked


def _matched_rows(wanted: Tensors, got: Tensors) -> Pair:
    """Pairs the reference's rows with the candidate's closest, leaving out those that rounding may have dropped.

    A row that leads the last one clearly must be on both lists. Of those that probably are, at least half must.
    """
    all_scores = scores_of(wanted).max(1)
    last_score = all_scores.min()
    largest_score_error = np.abs(np.sort(all_scores) - np.sort(scores_of(got).max(1))).max()
    rounding_error = max(largest_score_error, np.spacing(last_score))
    rows = np.argsort(-all_scores, kind="stable")[:_MOST_ROWS]
    scores = all_scores[rows]

    distances = np.abs(to_corners(wanted["boxes"][rows])[:, None] - to_corners(got["boxes"])).sum(2)
    if "labels" in wanted:
        distances += _CLASS_PENALTY * (wanted["labels"][rows] != got["labels"].T)
        is_compared = scores > _CLEAR_LEAD * last_score + LOWEST_SCORE
        leads_by_more_than_rounding = scores > last_score + _LIKELY_LEAD * rounding_error
        likely = np.flatnonzero(~is_compared & leads_by_more_than_rounding)
    else:  # Rows with a score for each class were not picked by those scores, so even the best may be missing.
        is_compared = np.zeros(len(rows), bool)
        likely = np.arange(len(rows))
    closest_first = likely[distances[likely].min(1).argsort(kind="stable")]
    is_compared[closest_first[: len(likely) // 2]] = True
    return rows[is_compared], distances[is_compared].argmin(1)
