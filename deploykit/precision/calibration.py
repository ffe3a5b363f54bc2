"""Measures a graph once, and then writes the plan for any choice of INT8 convolutions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.options import Precision
from deploykit.core.parallel import ordered_map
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

_LIMITS = np.geomspace(1 / 16, 1.25, 120)  # Where to clip, as shares of the largest value seen.
_INT8 = LayerPlan(precision=Precision.INT8)


class Recipe(NamedTuple):
    """The choices that suit some models and not others. A detector lives on rare large values, for one."""

    clipping_weight: float  # How much more an error from clipping counts than one from rounding.
    denoise: bool


RECIPES = (Recipe(4, denoise=False), Recipe(1.5, denoise=False), Recipe(4, denoise=True), Recipe(1.5, denoise=True))


class Calibration:
    def __init__(
        self, model: ir.Model, convs: Sequence[ir.Node], equalised: Equalised, images: ImageSet, progress: Progress
    ) -> None:
        """`convs` are all that may be INT8."""
        self.model, self.convs, self._equalised = model, convs, equalised.weights
        inputs = placement.inputs_of(convs)
        self._histograms = {value: Histogram(float(equalised.peaks[name_of(value)].max())) for value in inputs}
        moments = {conv: Moments(conv, len(images)) for conv in convs}
        balanced = apply(model, Plan(Precision.FP32, weights=equalised.weights))
        for seen in watch(balanced, map(name_of, inputs), progress.track(images, "Calibrating", len(images))):
            for value, histogram in self._histograms.items():
                histogram.add(seen[name_of(value)])
            for conv, each in moments.items():
                each.add(seen[name_of(operands(conv)[0])])
        self._steps_of_all = self._steps(dict.fromkeys(convs), RECIPES[0])

        def rounded(conv: ir.Node) -> dict[bool, Weights]:
            given = (
                self._float(conv),
                attribute(conv, "group", 1),
                moments.pop(conv),
                self._steps_of_all[operands(conv)[0]],
            )
            return {denoise: round_weights(*given, denoise=denoise) for denoise in (False, True)}

        self._rounded = dict(
            zip(convs, progress.track(ordered_map(rounded, convs), "Rounding weights", len(convs)), strict=True)
        )

    def _float(self, layer: ir.Node) -> Weights:
        return self._equalised.get(name_of(layer)) or weights_of(layer)

    def _steps(self, convs: Collection[ir.Node], recipe: Recipe) -> dict[ir.Value, float]:
        steps: dict[ir.Value, float] = {}
        for group in placement.tied_inputs(convs):
            levels = 2 * LEVELS + 1 if placement.saturable(group[0], convs) else LEVELS
            step = _best_step([self._histograms[value] for value in group], levels, recipe.clipping_weight)
            steps |= {source: step for value in group for source in placement.upstream(value)}
        return steps

    def plan(self, convs: Collection[ir.Node], recipe: Recipe) -> Plan:
        convs = dict.fromkeys(convs)
        return self._plan(convs, self._steps(convs, recipe), convs, recipe)

    def plan_of_one(self, convs: Collection[ir.Node]) -> Plan:
        """These alone in INT8, but with the scales and residuals that they would have among all the others."""
        return self._plan(convs, self._steps_of_all, dict.fromkeys(self.convs), RECIPES[0])

    def _plan(
        self, convs: Collection[ir.Node], steps: dict[ir.Value, float], company: Collection[ir.Node], recipe: Recipe
    ) -> Plan:
        readers = [*convs, *placement.movers(self.model.graph, convs)]
        scales = {value: steps[value] for node in readers for value in placement.data_inputs(node)}
        readers += placement.residuals(self.model.graph, company, scales)
        weights = {conv: self._rounded[conv][recipe.denoise] for conv in convs}
        saturated = set()
        for value, step in scales.items():
            if found := placement.saturable(value, convs):
                (layer, relu), shift = found, (LEVELS + 1) * step
                own = weights.get(layer) or self._float(layer)
                weights[layer] = own._replace(bias=own.bias - np.float32(shift))
                weights |= {conv: _reading_less(weights[conv], shift) for conv in value.consumers()}
                saturated.add(name_of(relu))
        return Plan(
            Precision.INT8,
            layers=dict.fromkeys(map(name_of, readers), _INT8),
            scales={name_of(value): step for value, step in scales.items()},
            weights=self._equalised | {name_of(layer): each for layer, each in weights.items()},
            saturated=frozenset(saturated),
        )


def _best_step(histograms: Sequence[Histogram], levels: int, clipping_weight: float) -> float:
    limits = _LIMITS * max(histogram.peak for histogram in histograms)
    errors: Array = np.sum([histogram.errors(limits, levels) for histogram in histograms], 0)
    return float(representable(limits[np.argmin(errors[0] + clipping_weight * errors[1])] / levels))


def _reading_less(weights: Weights, shift: float) -> Weights:
    """The same layer, for an input that is lower by `shift` everywhere."""
    assert weights.steps is not None
    gain = weights.steps * weights.kernel.sum((1, 2, 3))
    return weights._replace(bias=(weights.bias + shift * gain).astype(np.float32))
