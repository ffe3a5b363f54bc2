"""Writes the plan for one choice of INT8 convolutions, from what calibration has measured."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from deploykit.core.choices import Precision
from deploykit.core.plan import LayerPlan, Plan, TensorPlan, Weights
from deploykit.onnxkit.int8_paths import data_inputs
from deploykit.onnxkit.nodes import name_of, operands
from deploykit.passes.quantize import activation_folding, placement
from deploykit.passes.quantize.calibration import DEFAULT_SETTINGS, Calibration, CalibrationSettings
from deploykit.passes.quantize.scales import UINT8_MAX, QuantizationParameters, choose_parameters

# A range may pass a Clip's upper bound by this factor and still stand in for it, since its scale has been rounded.
_BOUND_TOLERANCE = 1.001


def write_plan(calibration: Calibration, layers: Collection[ir.Node], settings: CalibrationSettings) -> Plan:
    """Returns the plan with these convolutions and Adds in INT8, and with scales that are chosen for just these."""
    convs, adds = _convolutions_and_adds(layers)
    parameters = choose_parameters(
        calibration.model.graph,
        convs,
        placement.skip_inputs(adds),
        calibration.histograms,
        calibration.support,
        settings.clipping_weight,
    )
    return _write(calibration, layers, parameters, placed_among=convs, denoise=settings.denoise)


def write_sensitivity_plan(calibration: Calibration, layers: Collection[ir.Node]) -> Plan:
    """Returns the plan with these alone in INT8, with the scales and Q/DQ that they would have in full INT8."""
    return _write(
        calibration,
        layers,
        calibration.default_parameters,
        placed_among=calibration.quantizable,
        denoise=DEFAULT_SETTINGS.denoise,
    )


def _convolutions_and_adds(layers: Collection[ir.Node]) -> tuple[list[ir.Node], list[ir.Node]]:
    return [node for node in layers if node.op_type == "Conv"], [node for node in layers if node.op_type == "Add"]


def _write(
    calibration: Calibration,
    layers: Collection[ir.Node],
    parameters: Mapping[ir.Value, QuantizationParameters],
    *,
    placed_among: Collection[ir.Node],
    denoise: bool,
) -> Plan:
    """Returns the plan with `layers` in INT8, and with Q/DQ placed as if all of `placed_among` were INT8."""
    convs, adds = _convolutions_and_adds(layers)
    graph = calibration.model.graph
    support = calibration.support

    # Find the nodes that read INT8, and the tensors that are quantized for them.
    data_movement = placement.data_movement_nodes(graph, layers)
    int8_nodes = [*layers, *data_movement]
    inputs = [value for node in (*convs, *data_movement) for value in data_inputs(node)] + placement.skip_inputs(adds)
    outputs = placement.quantized_outputs(graph, convs, placed_among, support)
    quantized = {value: parameters[value] for value in (*inputs, *outputs)}
    int8_nodes += [producer for value in outputs if (producer := value.producer())]
    if support.has_float_outputs and not support.counts_reformats:
        int8_nodes += placement.residual_adds(graph, placed_among, quantized)

    weights: dict[ir.Node, Weights] = {}
    for conv in convs:
        rounded = calibration.rounded_weights[conv]
        weights[conv] = rounded.denoised if denoise else rounded.plain

    # Leave out each activation whose work the range of its quantized output can do.
    if support.unsigned:
        folded = [node for value in outputs if (node := _clip_done_by_range(value, quantized[value]))]
        for node in folded:
            del quantized[operands(node)[0]]  # The convolution now writes the activation's output itself.
    else:
        scales = {value: own.scale for value, own in quantized.items()}
        folded, weights = activation_folding.fold_relus(scales, weights, calibration.equalized)

    only_in_integers = set(outputs)
    return Plan(
        precision=Precision.INT8,
        float_precision=Precision.FP32,
        layers=dict.fromkeys(map(name_of, int8_nodes), LayerPlan(precision=Precision.INT8)),
        tensors={
            name_of(value): _tensor_plan(own, for_all_readers=value in only_in_integers)
            for value, own in quantized.items()
        },
        folded_activations=tuple(sorted(map(name_of, folded))),
        weights=calibration.equalized.weights | {name_of(layer): own for layer, own in weights.items()},
    )


def _clip_done_by_range(value: ir.Value, parameters: QuantizationParameters) -> ir.Node | None:
    """Returns the ReLU or Clip that makes `value`, if the unsigned range of `value` lies within its bounds."""
    clip = activation_folding.clip_before(value)
    if clip is None:
        return None
    starts_at_zero = parameters.zero_point == 0 and clip.low == 0
    ends_within_bound = UINT8_MAX * parameters.scale <= clip.high * _BOUND_TOLERANCE
    return clip.node if starts_at_zero and ends_within_bound else None


def _tensor_plan(parameters: QuantizationParameters, *, for_all_readers: bool) -> TensorPlan:
    return TensorPlan(
        dtype="int8" if parameters.zero_point is None else "uint8",
        scale=parameters.scale,
        zero_point=parameters.zero_point or 0,
        for_all_readers=for_all_readers,
    )
