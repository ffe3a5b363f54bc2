"""Measures a graph once, and then writes the plan for any choice of INT8 convolutions."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from deploykit.core.options import Precision
from deploykit.core.plan import LayerPlan, Plan, Weights
from deploykit.core.progress import Progress
from deploykit.core.record import Array
from deploykit.data.batches import ImageSet
from deploykit.onnxkit.nodes import attribute, name_of, operands
from deploykit.precision import placement
from deploykit.precision.equalisation import Equalised
from deploykit.precision.layers import weights_of
from deploykit.precision.lowering import apply
from deploykit.precision.rounding import LEVELS, representable, round_weights
from deploykit.precision.statistics import Histogram, Moments, watch

_CLIPPING_WEIGHT = float(
    os.environ.get("CW", 4)
)  # The largest values are the confident ones, so they count for more than their squared error.
_LIMITS = np.geomspace(1 / 16, 1.25, 120)  # As shares of the largest value seen.
_INT8 = LayerPlan(precision=Precision.INT8)


@dataclass
class Calibration:
    model: ir.Model
    convs: Sequence[ir.Node]  # All that may be INT8.
    equalised: Equalised

    def measure(self, images: ImageSet, progress: Progress) -> None:
        inputs = placement.inputs_of(self.convs)
        self._histograms = {value: Histogram(float(self.equalised.peaks[name_of(value)].max())) for value in inputs}
        moments = {conv: Moments(conv, len(images)) for conv in self.convs}
        balanced = apply(self.model, Plan(Precision.FP32, weights=self.equalised.weights))
        for seen in watch(balanced, map(name_of, inputs), progress.track(images, "Calibrating", len(images))):
            for value, histogram in self._histograms.items():
                histogram.add(seen[name_of(value)])
            for conv, each in moments.items():
                each.add(seen[name_of(operands(conv)[0])])
        self._rounded = {
            conv: round_weights(
                self._float(conv), attribute(conv, "group", 1), moments.pop(conv), self.steps[operands(conv)[0]]
            )
            for conv in progress.track(self.convs, "Rounding weights", len(self.convs))
        }

    def _float(self, layer: ir.Node) -> Weights:
        return self.equalised.weights.get(name_of(layer)) or weights_of(layer)

    @cached_property
    def steps(self) -> dict[ir.Value, float]:
        """With every convolution in INT8."""
        return self._steps(self.convs)

    def _steps(self, convs: Collection[ir.Node]) -> dict[ir.Value, float]:
        steps = {}
        for group in placement.tied_inputs(convs):
            levels = 2 * LEVELS + 1 if not os.environ.get("NOSAT") and placement.saturable(group[0], convs) else LEVELS
            step = _best_step([self._histograms[value] for value in group], levels)
            steps |= {source: step for value in group for source in placement.upstream(value)}
        return steps

    def plan(self, convs: Collection[ir.Node], *, retie: bool = True) -> Plan:
        """Without `retie`, scales stay as they are with everything in INT8, which is what ranking layers needs."""
        graph, convs = self.model.graph, dict.fromkeys(convs)
        steps = self._steps(convs) if retie else self.steps
        readers = [*convs, *([] if os.environ.get("NOMOVE") else placement.movers(graph, convs))]
        scales = {value: steps[value] for node in readers for value in placement.data_inputs(node)}
        if not os.environ.get("NORES"):
            readers += placement.residuals(graph, convs if retie else dict.fromkeys(self.convs), scales)
        weights = {layer: self._rounded[layer] for layer in convs}
        saturated = set()
        for value, step in scales.items():
            if not os.environ.get("NOSAT") and (found := placement.saturable(value, convs)):
                layer, relu = found
                shift = (LEVELS + 1) * step
                own = weights.get(layer) or self._float(layer)
                weights[layer] = own._replace(bias=own.bias - np.float32(shift))
                weights |= {conv: _reading_less(weights[conv], shift) for conv in value.consumers()}
                saturated.add(name_of(relu))
        return Plan(
            Precision.INT8,
            layers=dict.fromkeys(map(name_of, readers), _INT8),
            scales={name_of(value): step for value, step in scales.items()},
            weights=self.equalised.weights | {name_of(layer): each for layer, each in weights.items()},
            saturated=frozenset(saturated),
        )


def _best_step(histograms: Iterable[Histogram], levels: int) -> float:
    limits = _LIMITS * max(histogram.peak for histogram in histograms)
    errors: Array = np.sum([histogram.errors(limits, levels) for histogram in histograms], 0)
    return float(representable(limits[np.argmin(errors[0] + _CLIPPING_WEIGHT * errors[1])] / levels))


def _reading_less(weights: Weights, shift: float) -> Weights:
    """The same layer, for an input that is lower by `shift` everywhere."""
    assert weights.steps is not None
    return weights._replace(
        bias=(weights.bias + shift * weights.steps * weights.kernel.sum((1, 2, 3))).astype(np.float32)
    )
