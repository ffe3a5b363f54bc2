"""Heads that give a fixed number of rows of corners, score and class, in an order that rounding changes."""

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.tasks.base import Pair
from deploykit.tasks.boxes import centred
from deploykit.tasks.detection import LOWEST_SCORE, Detection

_NEAR_THE_CUT = 1.5  # A row within this factor of the last one's score may as well have missed the list.
_RESOLVED = 4  # Rounding decides the list among rows that lead the last by less than this many times its own size.


class EndToEndDetection(Detection):
    def _fields(self, outputs: Tensors, row: int | slice = slice(None)) -> Tensors:
        fields = super()._fields(outputs, row)
        return fields if "angles" in fields else fields | {"boxes": centred(fields["boxes"])}

    def _distinct(self, found: Tensors, iou: float, angles: Array | None) -> Tensors:
        return super()._distinct(found, iou, angles) if self.signature.top_k else found

    def is_discrete(self, part: Part) -> bool:
        return part.name == "labels"

    def paired_parts(self, reference: Tensors, candidate: Tensors) -> dict[str, Pair]:
        parts = super().paired_parts(*self._matched(reference, candidate))
        # Among weak rows, a head that keeps each box's best class has too many close calls.
        scores = parts["scores"][0]
        decided = scores >= min(self.conf, scores.max(initial=0))
        wanted, got = (np.sort(self._output(outputs)[..., 4]) for outputs in (reference, candidate))
        # Sorted, all the scores compare, whichever rows they belong to.
        return parts | {"labels": (parts["labels"][0][decided], parts["labels"][1][decided]), "scores": (wanted, got)}

    def _paired_fields(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        return super()._paired_fields(*self._matched(reference, candidate))

    def _matched(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        """Returns both sides' outputs with only the rows that can be compared, as if they were of one image."""
        name = self.signature.outputs[0].name
        images = [_matched_rows(*pair) for pair in zip(reference[name], candidate[name], strict=True)]
        wanted, got = (np.concatenate(rows)[None] for rows in zip(*images, strict=True))
        return reference | {name: wanted}, candidate | {name: got}


def _matched_rows(wanted: Array, got: Array) -> Pair:
    """Pairs the reference's rows with the candidate's closest, leaving out those that rounding may have dropped.

    A row that leads the last one clearly must be on both lists. Of the others, at least half must.
    """
    scores, last = wanted[:, 4], wanted[:, 4].min()
    rounding = max(np.abs(np.sort(scores) - np.sort(got[:, 4])).max(), np.spacing(last))
    apart = np.abs(wanted[:, None, :4] - got[:, :4]).sum(2) + 1e-3 * (wanted[:, 5:6] != got[:, 5])
    compared = scores > _NEAR_THE_CUT * last + LOWEST_SCORE
    likely = np.flatnonzero(~compared & (scores > last + _RESOLVED * rounding))
    closest_first = likely[apart[likely].min(1).argsort(kind="stable")]
    compared[closest_first[: len(likely) // 2]] = True
    return wanted[compared], got[apart[compared].argmin(1)]
