"""Runs the calibration images through a model once, and keeps all that a plan for any choice of layers needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from deploykit.core.parallel import ordered_map
from deploykit.core.plan import Weights
from deploykit.core.progress import Progress
from deploykit.data.batches import ImageSet
from deploykit.onnxkit.activations import activation_after
from deploykit.onnxkit.nodes import attribute, is_depthwise, name_of, operands
from deploykit.passes.quantize import placement, statistics
from deploykit.passes.quantize.equalization import Equalized
from deploykit.passes.quantize.rounding import INT8_MAX, round_weights
from deploykit.passes.quantize.scales import QuantizationParameters, choose_parameters
from deploykit.passes.quantize.statistics import Histogram, PatchMoments
from deploykit.targets.base import Int8Support

# From here down, SiLU, GELU and the like are as good as constant. SiLU(-8) is -0.003.
_FLAT_BELOW = -8

# The histogram of a layer's output spans the peak of a few images, times a margin for all the others. Both are set by
# judgement: more images take longer, and a wider margin makes the bins coarser.
_PEAK_IMAGES = 16
_PEAK_MARGIN = 2


class CalibrationSettings(NamedTuple):
    """The choices that suit some models and not others. A detector, for one, depends on rare large values."""

    clipping_weight: float  # How much more an error from clipping counts than one from rounding.
    denoise: bool  # Whether to shrink the weights that read mostly rounding noise. See `round_weights`.


# The clipping weights are set by judgement: one spares large values, and the other is near the plain squared error.
DEFAULT_SETTINGS = CalibrationSettings(clipping_weight=4, denoise=False)
SETTINGS_TO_TRY = (
    DEFAULT_SETTINGS,
    CalibrationSettings(clipping_weight=1.5, denoise=False),
    CalibrationSettings(clipping_weight=4, denoise=True),
    CalibrationSettings(clipping_weight=1.5, denoise=True),
)


class RoundedWeights(NamedTuple):
    """A convolution's INT8 weights, for each value of `CalibrationSettings.denoise`."""

    plain: Weights
    denoised: Weights


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What was measured on the calibration images. `plan_writing.py` makes plans from it."""

    model: ir.Model  # The float model, with the weights from before equalization.
    quantizable: Sequence[ir.Node]  # The convolutions that may be INT8.
    adds: Sequence[ir.Node]  # The residual Adds that may read their skip input in INT8, for a target that asks.
    support: Int8Support
    equalized: Equalized
    histograms: Mapping[ir.Value, Histogram]
    # These are the parameters with every quantizable layer in INT8, and with the default settings.
    default_parameters: Mapping[ir.Value, QuantizationParameters]
    rounded_weights: Mapping[ir.Node, RoundedWeights]


def calibrate(
    model: ir.Model,
    quantizable: Sequence[ir.Node],
    adds: Sequence[ir.Node],
    equalized: Equalized,
    support: Int8Support,
    images: ImageSet,
    progress: Progress,
) -> Calibration:
    """Collects a histogram of every tensor that may be quantized, and rounds the weights of every quantizable layer."""
    outputs = placement.quantized_outputs(model.graph, quantizable, quantizable, support)
    skips = placement.skip_inputs(adds)
    histograms = _empty_histograms(placement.inputs_of(quantizable), [*outputs, *skips], equalized, images)
    moments = {conv: PatchMoments(conv, len(images)) for conv in quantizable}
    batches = progress.track(images, "Calibrating", len(images))
    for tensors in statistics.observe(equalized.model, map(name_of, histograms), batches):
        for value, histogram in histograms.items():
            histogram.add(tensors[name_of(value)])
        for conv in quantizable:
            moments[conv].add(tensors[name_of(operands(conv)[0])])

    parameters = choose_parameters(
        model.graph, quantizable, skips, histograms, support, DEFAULT_SETTINGS.clipping_weight
    )

    def round_both_ways(conv: ir.Node) -> RoundedWeights:
        weights = equalized.weights_of(conv)
        groups = attribute(conv, "group", 1)
        own_moments = moments.pop(conv)  # Covariances are large, so each is freed as soon as it has been used.
        input_scale = parameters[operands(conv)[0]].scale
        largest = INT8_MAX if is_depthwise(conv) else support.largest_dense_weight
        return RoundedWeights(
            plain=round_weights(weights, groups, own_moments, input_scale, denoise=False, largest_integer=largest),
            denoised=round_weights(weights, groups, own_moments, input_scale, denoise=True, largest_integer=largest),
        )

    rounded = progress.track(ordered_map(round_both_ways, quantizable), "Rounding weights", len(quantizable))
    return Calibration(
        model=model,
        quantizable=quantizable,
        support=support,
        adds=adds,
        equalized=equalized,
        histograms=histograms,
        default_parameters=parameters,
        rounded_weights=dict(zip(quantizable, rounded, strict=True)),
    )


def _empty_histograms(
    inputs: Sequence[ir.Value], others: Sequence[ir.Value], equalized: Equalized, images: ImageSet
) -> dict[ir.Value, Histogram]:
    """Returns a histogram of the right span for each tensor. Equalization has measured only the inputs' peaks."""
    histograms = {value: Histogram(float(equalized.channel_peaks[name_of(value)].max())) for value in inputs}
    unmeasured = [value for value in others if value not in histograms]
    if unmeasured:
        peaks = statistics.peaks(equalized.model, images.first(_PEAK_IMAGES))
        for value in unmeasured:
            histograms[value] = Histogram(_PEAK_MARGIN * peaks[name_of(value)], floor=_flat_below(value))
    return histograms


def _flat_below(value: ir.Value) -> float:
    """Returns the number below which the activation that follows a tensor gives one result for every value."""
    activation = activation_after(value)
    if activation is None:
        return -math.inf
    operators = {node.op_type for node in activation.nodes}
    if operators == {"Relu"}:
        return 0
    if operators & {"LeakyRelu", "Clip"}:
        return -math.inf
    return _FLAT_BELOW
