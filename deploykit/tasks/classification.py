"""Image classification, from logits or from probabilities."""

from collections.abc import Sequence

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.tasks.base import Measure, Scorer, Task, share_of

CHANGED_TOP1, PROBABILITY_MOVED = 0.15, 0.15


class Classification(Task):
    metric = "top-1"

    def _probabilities(self, outputs: Tensors) -> Array:
        values = self._output(outputs).astype(np.float32)
        values = values.reshape(len(values), -1)
        if self.signature.part("probabilities"):
            return values
        powers: Array = np.exp(values - values.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)  # type: ignore[no-any-return]

    def decode(self, outputs: Tensors, row: int) -> Array:
        return np.asarray(self._probabilities(outputs)[row])

    def agreement(self, reference: Sequence[Array], candidate: Sequence[Array]) -> list[Measure]:
        a, b = np.array(reference), np.array(candidate)
        return [
            share_of("top-1 changed", a.argmax(1) != b.argmax(1), CHANGED_TOP1),
            Measure("probability moved", np.abs(a - b).sum(1).mean() / 2, PROBABILITY_MOVED),
        ]

    def scorer(self, decoded: Sequence[Array], labels: Sequence[Array]) -> Scorer:
        right = np.argmax(decoded, 1) == np.array(labels)
        return lambda weights: 100 * float(np.average(right, weights=weights))

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        return float(np.square(np.sqrt(self._probabilities(reference)) - np.sqrt(self._probabilities(candidate))).sum())
