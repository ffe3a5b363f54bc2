"""Chooses each tensor's scale and zero point, by the least squared error on its histogram.

This is often called MSE calibration (Choukroun et al. 2019). A small scale clips the large values and a large one
rounds all of them coarsely, so a series of clipping limits is tried. Here the error from clipping has its own weight.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.onnxkit.int8_paths import moves_int8, upstream
from deploykit.passes.quantize import placement
from deploykit.passes.quantize.activation_folding import clip_before, shiftable_relu
from deploykit.passes.quantize.rounding import INT8_MAX, round_up_to_fp16
from deploykit.passes.quantize.statistics import TINY, Histogram
from deploykit.targets.base import Int8Support

UINT8_MAX = 255

# A range may reach this far past the largest value seen, as other images will. It is set by judgement.
_HEADROOM = 1.25
# These clipping limits are tried, as shares of the largest value seen. They are set by judgement, 2.5% apart.
_LIMIT_SHARES = np.geomspace(1 / 16, _HEADROOM, 120)


class QuantizationParameters(NamedTuple):
    """They map a tensor's integers to its values: `value = scale * (integer - zero_point)`."""

    scale: float
    zero_point: int | None = None  # Symmetric INT8 has None, and UINT8 has a number.


def choose_parameters(
    graph: ir.Graph,
    convs: Collection[ir.Node],
    skips: Iterable[ir.Value],
    histograms: Mapping[ir.Value, Histogram],
    support: Int8Support,
    clipping_weight: float,
) -> dict[ir.Value, QuantizationParameters]:
    """Returns the parameters of every tensor that may be quantized when these convolutions and skips are INT8."""
    int8_convs = set(convs)
    inputs = placement.inputs_of(convs)
    outputs = placement.quantized_outputs(graph, convs, convs, support)
    chosen: dict[ir.Value, QuantizationParameters] = {}
    for group in placement.groups_sharing_a_scale(dict.fromkeys([*inputs, *skips, *outputs])):
        own_histograms = [histograms[value] for value in group]
        with_sources = [source for value in group for source in upstream(value)]
        if support.unsigned:
            parameters = unsigned_parameters(own_histograms, clipping_weight, _upper_bound(with_sources))
        else:
            levels = UINT8_MAX if shiftable_relu(group[0], int8_convs) else INT8_MAX
            parameters = symmetric_parameters(own_histograms, clipping_weight, levels)
        chosen |= dict.fromkeys(with_sources, parameters)
    return chosen


def symmetric_parameters(
    histograms: Sequence[Histogram], clipping_weight: float, levels: int = INT8_MAX
) -> QuantizationParameters:
    """Returns the best scale for tensors that share one, with `levels` integers from zero to the clipping limit."""
    limits = _LIMIT_SHARES * max(histogram.peak for histogram in histograms)
    scales = limits / levels
    best = _index_of_least_error(histograms, limits, scales, clipping_weight)
    return QuantizationParameters(float(round_up_to_fp16(scales[best])))


def unsigned_parameters(
    histograms: Sequence[Histogram], clipping_weight: float, upper_bound: float = math.inf
) -> QuantizationParameters:
    """Returns the best scale and zero point for tensors that share them, with no level above `upper_bound`.

    Each side of zero gets only the range that it needs. SiLU, for one, reaches far above zero and little below it.
    """
    lows, highs = zip(*(histogram.extent for histogram in histograms), strict=True)
    reach_below = -min(lows)
    reach_above = max(highs)
    limits = _LIMIT_SHARES * max(reach_below, reach_above, TINY)
    range_below = np.minimum(limits, reach_below)
    range_above = np.minimum(limits, min(_HEADROOM * reach_above, upper_bound))
    scales = np.maximum((range_below + range_above) / UINT8_MAX, TINY)
    best = _index_of_least_error(histograms, limits, scales, clipping_weight)
    return QuantizationParameters(float(np.float32(scales[best])), zero_point=round(range_below[best] / scales[best]))


def _index_of_least_error(histograms: Sequence[Histogram], limits: Array, scales: Array, clipping_weight: float) -> int:
    rounding, clipping = np.sum([histogram.errors(limits, scales) for histogram in histograms], axis=0)
    return int(np.argmin(rounding + clipping_weight * clipping))


def _upper_bound(values: Collection[ir.Value]) -> float:
    """Returns the largest value that these tensors can hold, which is finite only if all of them come from Clips."""
    bounds = []
    for value in values:
        producer = value.producer()
        if producer is not None and moves_int8(producer):
            continue  # It holds only the values of its sources, which are among `values` too.
        clip = clip_before(value)
        bounds.append(clip.high if clip else math.inf)
    return max(bounds)
