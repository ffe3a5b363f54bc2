"""Writes a plan into a graph, in a target's dialect."""

import json

import numpy as np
import onnx_ir as ir

from deploykit.core.options import Precision
from deploykit.core.plan import PINS_KEY, PRECISION_KEY, Plan
from deploykit.core.record import Array
from deploykit.core.target import Dialect, TargetSpec
from deploykit.onnxkit import files, half
from deploykit.onnxkit.nodes import add_constant, drop_unused_constants, name_of, new_node, operands
from deploykit.onnxkit.opsets import with_opset

_AXIS = {"axis": 0}  # TensorRT 8 takes a missing one for 0, and later versions for 1.
_WIDTHS = {Precision.FP32: 4, Precision.FP16: 2, Precision.INT8: 1}


def apply(model: ir.Model, plan: Plan) -> ir.Model:
    """A copy with the plan's weights and Q/DQ, still all in FP32."""
    model = model.clone()
    graph, int8 = model.graph, plan.layers_in(Precision.INT8)
    readers = {
        value: [(node, index) for node, index in value.uses() if node.name in int8 or value.name in plan.written]
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs))
        if value.name in plan.scales
    }
    for node in list(graph):
        if node.name in plan.weights:
            _set_weights(graph, node, plan)
    order = {node: position for position, node in enumerate(graph)}
    for value, uses in readers.items():
        name, maker = name_of(value), value.producer()
        leaves = value.is_graph_output() and name in plan.written
        if not uses and not leaves:
            continue
        source = operands(maker)[0] if maker and maker.name in plan.saturated else value
        nodes = _quantise(graph, source, np.array(plan.scales[name]), plan.zeros.get(name))
        if name in plan.written and len(uses) > 1 and int8.isdisjoint(node.name for node, _ in uses):
            # ONNX Runtime gives each reader a DQ of its own, and would then not know a GELU or a SiLU.
            nodes.append(new_node("Identity", nodes[-1].outputs, f"{name}/shared", ir.DataType.FLOAT))
        if uses:
            graph.insert_before(min((node for node, _ in uses), key=order.__getitem__), nodes)
        else:
            graph.extend(nodes)
        rounded = nodes[-1].outputs[0]
        for node, index in uses:
            node.replace_input_with(index, rounded)
        if leaves:
            graph.outputs[graph.outputs.index(value)] = rounded
            value.name, rounded.name, rounded.shape = f"{name}/unrounded", name, value.shape
    graph.remove([node for node in graph if node.name in plan.saturated], safe=True)
    drop_unused_constants(graph)
    return model


def _set_weights(graph: ir.Graph, layer: ir.Node, plan: Plan) -> None:
    (kernel, bias, steps), name = plan.weights[name_of(layer)], layer.name
    nodes = []
    if steps is None:
        values = [add_constant(graph, kernel, f"{name}/kernel"), add_constant(graph, bias, f"{name}/bias")]
    elif plan.zeros:
        sums = steps * np.float32(plan.scales[name_of(operands(layer)[0])])
        nodes = [
            _dequantise(graph, add_constant(graph, kernel, f"{name}/kernel"), steps),
            _dequantise(graph, add_constant(graph, np.rint(bias / sums).astype(np.int32), f"{name}/bias"), sums),
        ]
        values = [node.outputs[0] for node in nodes]
    else:  # Floats ahead of a Q, since TensorRT 8.5 is not known to accept integers ahead of a DQ.
        nodes = _quantise(graph, add_constant(graph, kernel * steps[:, None, None, None], f"{name}/kernel"), steps)
        values = [nodes[-1].outputs[0], add_constant(graph, bias, f"{name}/bias")]
    graph.insert_before(layer, nodes)
    layer.resize_inputs(3)
    for index, value in enumerate(values, 1):
        layer.replace_input_with(index, value)


def _grid(graph: ir.Graph, value: ir.Value, steps: Array, zeros: Array) -> list[ir.Value]:
    """TensorRT 8 insists on the zero point."""
    scale = add_constant(graph, steps.astype(np.float32), f"{value.name}/scale")
    return [scale, add_constant(graph, zeros, f"{value.name}/zero")]


def _quantise(graph: ir.Graph, value: ir.Value, steps: Array, zero: int | None = None) -> list[ir.Node]:
    """A Q and its DQ. With a `zero` they are unsigned."""
    zeros = np.zeros(steps.shape, np.int8) if zero is None else np.array(zero, np.uint8)
    grid, dtype = _grid(graph, value, steps, zeros), ir.DataType.from_numpy(zeros.dtype)
    down = new_node("QuantizeLinear", [value, *grid], f"{value.name}/int8", dtype, _AXIS)
    return [down, new_node("DequantizeLinear", [down.outputs[0], *grid], f"{value.name}/dq", ir.DataType.FLOAT, _AXIS)]


def _dequantise(graph: ir.Graph, integers: ir.Value, steps: Array) -> ir.Node:
    assert integers.dtype is not None
    grid = _grid(graph, integers, steps, np.zeros(steps.shape, integers.dtype.numpy()))
    return new_node("DequantizeLinear", [integers, *grid], f"{integers.name}/dq", ir.DataType.FLOAT, _AXIS)


def lower(model: ir.Model, plan: Plan, target: TargetSpec) -> ir.Model:
    opset = target.int8.opset if plan.precision is Precision.INT8 else None
    lowered = with_opset(apply(model, plan), opset or target.opset)
    lowered.metadata_props[PRECISION_KEY] = plan.precision.value
    if target.dialect is Dialect.WEAK:
        computes_floats = {node.name for node in lowered.graph if node.outputs[0].dtype == half.FLOAT}
        pins = {
            name: layer.precision for name, layer in plan.layers.items() if layer.pinned and name in computes_floats
        }
        lowered.metadata_props[PINS_KEY] = json.dumps(pins)
    elif target.dialect is Dialect.STRONG and plan.precision is not Precision.FP32:
        half.narrow(lowered, plan.layers_in(Precision.FP32))
    return files.for_old_readers(lowered)


def deployed_bytes(model: ir.Model, plan: Plan) -> int:
    """The size of the weights at the precision that each layer runs in."""
    sizes: dict[ir.Value, int] = {}
    for node in model.graph:
        precision = plan.layer(name_of(node)).precision
        sizes |= {value: value.const_value.size * _WIDTHS[precision] for value in operands(node) if value.const_value}
    return sum(sizes.values())
