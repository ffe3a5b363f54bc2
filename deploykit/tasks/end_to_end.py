"""Detectors whose graph picks its best boxes itself, and gives a fixed number of the rows that `rows.py` describes.

Rounding changes the order of those rows, and which weak ones make the list. So they must be matched first.
"""

from typing import TYPE_CHECKING

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.tasks.base import Pair
from deploykit.tasks.boxes import to_centre_and_size
from deploykit.tasks.detection import LOWEST_SCORE, Detection
from deploykit.tasks.rows import BOX, CLASS, SCORE

if TYPE_CHECKING:
    from torch import Tensor

# These are set by judgement. Lower factors compare more rows, but risk blaming a model for a row that rounding dropped.
_CLEAR_LEAD = 1.5  # A row is surely on both lists if its score is this many times the last row's.
_LIKELY_LEAD = 4  # It probably is if its lead over the last row is this many times the scores' rounding error.
_CLASS_PENALTY = 1e-3  # This many pixels are added for another class, which only breaks ties between equal boxes.


class EndToEndDetection(Detection):
    """A detector with an NMS-free head, such as YOLOv10's, or one that was exported with `--top-k`."""

    def _fields(self, outputs: Tensors, row: int | slice = slice(None)) -> Tensors:
        fields = super()._fields(outputs, row)
        if "angles" in fields:  # Oriented boxes are centres and sizes already.
            return fields
        return fields | {"boxes": to_centre_and_size(fields["boxes"])}

    def _after_nms(self, fields: Tensors, iou: float, angles: Array | None) -> Tensors:
        if self.signature.top_k:  # Those rows come from a dense head, so they still hold duplicates.
            return super()._after_nms(fields, iou, angles)
        return fields

    def _sizes_of(self, boxes: "Tensor") -> "Tensor":
        return boxes[..., 2:] if self.signature.part("angles") else boxes[..., 2:] - boxes[..., :2]

    def is_discrete(self, part: Part) -> bool:
        return part.name == "labels"

    def paired_parts(self, reference: Tensors, candidate: Tensors) -> dict[str, Pair]:
        parts = super().paired_parts(*self._matched_outputs(reference, candidate))

        # Among weak rows, a head that keeps each box's best class has too many close calls.
        wanted_scores, _ = parts["scores"]
        is_confident = wanted_scores >= min(self.conf, wanted_scores.max(initial=0))
        wanted_classes, got_classes = parts["labels"]
        parts["labels"] = (wanted_classes[is_confident], got_classes[is_confident])

        # Once they are sorted, all the scores can be compared, whichever rows they belong to.
        parts["scores"] = (self._sorted_scores(reference), self._sorted_scores(candidate))
        return parts

    def _sorted_scores(self, outputs: Tensors) -> Array:
        return np.sort(self._first_output(outputs)[..., SCORE])

    def _paired_fields(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        return super()._paired_fields(*self._matched_outputs(reference, candidate))

    def _matched_outputs(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        """Returns both sides' outputs with only the rows that can be compared, as if they were of one image."""
        name = self.signature.outputs[0].name
        pairs = [_matched_rows(*image) for image in zip(reference[name], candidate[name], strict=True)]
        wanted = np.concatenate([rows for rows, _ in pairs])
        got = np.concatenate([rows for _, rows in pairs])
        return reference | {name: wanted[None]}, candidate | {name: got[None]}


def _matched_rows(wanted: Array, got: Array) -> Pair:
    """Pairs the reference's rows with the candidate's closest, leaving out those that rounding may have dropped.

    A row that leads the last one clearly must be on both lists. Of those that probably are, at least half must.
    """
    scores = wanted[:, SCORE]
    last_score = scores.min()
    largest_score_error = np.abs(np.sort(scores) - np.sort(got[:, SCORE])).max()
    rounding_error = max(largest_score_error, np.spacing(last_score))

    box_distances = np.abs(wanted[:, None, BOX] - got[:, BOX]).sum(2)
    is_other_class = wanted[:, CLASS, None] != got[:, CLASS]
    distances = box_distances + _CLASS_PENALTY * is_other_class

    is_compared = scores > _CLEAR_LEAD * last_score + LOWEST_SCORE
    leads_by_more_than_rounding = scores > last_score + _LIKELY_LEAD * rounding_error
    likely = np.flatnonzero(~is_compared & leads_by_more_than_rounding)
    closest_first = likely[distances[likely].min(1).argsort(kind="stable")]
    is_compared[closest_first[: len(likely) // 2]] = True
    return wanted[is_compared], got[distances[is_compared].argmin(1)]
