"""Writes a plan into a graph, in a target's dialect, and makes of any such graph the one that a CPU can judge."""

import json

import numpy as np
import onnx_ir as ir

from deploykit.core.options import Precision
from deploykit.core.plan import Plan, Weights
from deploykit.core.record import Array
from deploykit.core.target import Dialect, TargetSpec
from deploykit.onnxkit import files, half
from deploykit.onnxkit.nodes import add_constant, drop_unused_constants, name_of, new_node, operands
from deploykit.onnxkit.opsets import with_opset

PRECISION_KEY, PINS_KEY = "deploykit.precision", "deploykit.pins"  # A weakly typed graph cannot say these in its types.
_WIDTHS = {Precision.FP32: 4, Precision.FP16: 2, Precision.INT8: 1}


def apply(model: ir.Model, plan: Plan) -> ir.Model:
    """A copy with the plan's weights and Q/DQ, still all in FP32."""
    model = model.clone()
    graph, int8 = model.graph, plan.layers_in(Precision.INT8)
    dequantised: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node.name in plan.weights:
            _set_weights(graph, node, plan.weights[name_of(node)])
        for index, value in enumerate(node.inputs if node.name in int8 else ()):
            if value is not None and value.name in plan.scales:
                if value not in dequantised:
                    maker = value.producer()
                    source = operands(maker)[0] if maker and maker.name in plan.saturated else value
                    dequantised[value] = _quantise(graph, source, np.array(plan.scales[name_of(value)]), node)
                node.replace_input_with(index, dequantised[value])
    graph.remove([node for node in graph if node.name in plan.saturated], safe=True)
    drop_unused_constants(graph)
    return model


def _set_weights(graph: ir.Graph, layer: ir.Node, weights: Weights) -> None:
    kernel, bias, steps = weights
    if steps is None:
        value = add_constant(graph, kernel, f"{layer.name}/kernel")
    else:  # Floats ahead of a Q, since TensorRT 8.5 is not known to accept integers ahead of a DQ.
        floats = add_constant(graph, kernel * steps[:, None, None, None], f"{layer.name}/kernel")
        value = _quantise(graph, floats, steps, layer)
    layer.resize_inputs(3)
    layer.replace_input_with(1, value)
    layer.replace_input_with(2, add_constant(graph, bias, f"{layer.name}/bias"))


def _quantise(graph: ir.Graph, value: ir.Value, steps: Array, reader: ir.Node) -> ir.Value:
    """TensorRT 8 insists on the zero point, and takes a missing axis for 0 where later versions take 1."""
    scale = add_constant(graph, steps.astype(np.float32), f"{value.name}/scale")
    zero = add_constant(graph, np.zeros(steps.shape, np.int8), f"{value.name}/zero")
    down = new_node("QuantizeLinear", [value, scale, zero], f"{value.name}/int8", ir.DataType.INT8, {"axis": 0})
    up = new_node(
        "DequantizeLinear", [down.outputs[0], scale, zero], f"{value.name}/dq", ir.DataType.FLOAT, {"axis": 0}
    )
    graph.insert_before(reader, [down, up])
    return up.outputs[0]


def lower(model: ir.Model, plan: Plan, target: TargetSpec) -> ir.Model:
    lowered = with_opset(apply(model, plan), target.opset)
    lowered.metadata_props[PRECISION_KEY] = plan.precision.value
    if target.dialect is Dialect.WEAK:
        computes_floats = {node.name for node in lowered.graph if node.outputs[0].dtype == half.FLOAT}
        pins = {
            name: layer.precision for name, layer in plan.layers.items() if layer.pinned and name in computes_floats
        }
        lowered.metadata_props[PINS_KEY] = json.dumps(pins)
    elif plan.precision is not Precision.FP32:
        half.narrow(lowered, plan.layers_in(Precision.FP32))
    return files.for_old_readers(lowered)


def deployed_bytes(model: ir.Model, plan: Plan) -> int:
    """The size of the weights at the precision that each layer runs in."""
    sizes: dict[ir.Value, int] = {}
    for node in model.graph:
        precision = plan.layer(name_of(node)).precision
        sizes |= {value: value.const_value.size * _WIDTHS[precision] for value in operands(node) if value.const_value}
    return sum(sizes.values())


def pins_of(model: ir.Model) -> dict[str, Precision] | None:
    """The layers whose precision a builder may not choose. None if the graph's types say it all."""
    pins = model.metadata_props.get(PINS_KEY)
    return None if pins is None else {name: Precision(value) for name, value in json.loads(pins).items()}


def simulate(deployed: ir.Model) -> ir.Model:
    """An FP32 graph that rounds wherever the device does. It is made from the delivered file, not from the plan."""
    model = files.from_proto(files.to_proto(deployed))
    if (pins := pins_of(model)) is not None and model.metadata_props.get(PRECISION_KEY) != Precision.FP32:
        half.narrow(model, {name for name, precision in pins.items() if precision is Precision.FP32})
    half.emulate(model)
    return model
