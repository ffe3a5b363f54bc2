"""Image classification, from logits or from probabilities."""

from collections.abc import Sequence

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.tasks.base import Measure, Scorer, Task, share_of
from deploykit.tasks.findings import Classes, View

CHANGED_TOP1, PROBABILITY_MOVED = 0.15, 0.1
_LEADING = 5


class Classification(Task):
    metric = "top-1"
    protocol = "the share of images whose folder names the class with the highest score"

    def _probabilities(self, outputs: Tensors) -> Array:
        values = self._output(outputs).astype(np.float32)
        values = values.reshape(len(values), -1)
        if self.signature.part("probabilities"):
            return values
        powers: Array = np.exp(values - values.max(1, keepdims=True))
        return np.asarray(powers / powers.sum(1, keepdims=True))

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

    def class_scores(self, decoded: Sequence[Array], labels: Sequence[Array]) -> dict[int, float]:
        found, truth = np.argmax(decoded, 1), np.array(labels)
        return {int(label): 100 * float(np.mean(found[truth == label] == label)) for label in np.unique(truth)}

    def findings(self, outputs: Tensors, row: int, view: View) -> Classes:
        return Classes(self.decode(outputs, row), self.signature.names, view.size)

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        """In the gaps between the leading classes' logits. Probabilities would let a few close calls decide."""
        wanted, got = (np.log(self._probabilities(outputs) + 1e-30) for outputs in (reference, candidate))
        leading = np.take_along_axis(wanted - got, np.argsort(-wanted, 1)[:, :_LEADING], 1)
        return float(leading.var(1).sum())
