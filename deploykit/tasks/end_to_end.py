"""Heads that give a fixed number of rows of corners, score and class, in an order that rounding changes."""

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.tasks.boxes import centred
from deploykit.tasks.detection import LOWEST_SCORE, Detection

_NEAR_THE_CUT = 1.5  # A row within this factor of the last one's score may as well have missed the list.
_TIED_LABELS = 0.2  # So many rows may change class, since a head that keeps each box's best class has close calls.


class EndToEndDetection(Detection):
    def _fields(self, outputs: Tensors, row: int | slice = slice(None)) -> Tensors:
        fields = super()._fields(outputs, row)
        return fields if "angles" in fields else fields | {"boxes": centred(fields["boxes"])}

    def _distinct(self, found: Tensors, iou: float, angles: Array | None) -> Tensors:
        return super()._distinct(found, iou, angles) if self.signature.top_k else found

    def aligned(self, reference: Tensors, candidate: Tensors) -> Tensors:
        pairs = zip(self._output(reference), self._output(candidate), strict=True)
        return candidate | {self.signature.outputs[0].name: np.stack([_in_order_of(*pair) for pair in pairs])}


def _in_order_of(wanted: Array, got: Array) -> Array:
    """Rows that rounding alone could have moved off the list are copied from `wanted`, so that they compare equal."""
    clear, rows = wanted[:, 4] > _NEAR_THE_CUT * wanted[:, 4].min() + LOWEST_SCORE, wanted.copy()
    apart = np.abs(wanted[clear, None, :4] - got[:, :4]).sum(2) + 1e-3 * (wanted[clear, 5:6] != got[:, 5])
    rows[clear] = got[apart.argmin(1)]
    if (rows[:, 5] != wanted[:, 5]).sum() <= _TIED_LABELS * clear.sum() + 1:
        rows[:, 5] = wanted[:, 5]
    rows[np.argsort(wanted[:, 4], kind="stable"), 4] = np.sort(got[:, 4])  # Sorted, scores compare whatever the order.
    return rows
