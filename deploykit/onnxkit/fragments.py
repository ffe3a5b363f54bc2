"""Some nodes of a graph, as a model that can be run on its own."""

from collections.abc import Collection

import onnx_ir as ir

from deploykit.onnxkit.files import IR_VERSION
from deploykit.onnxkit.nodes import new_constant, operands, shape_of


def fragment(nodes: Collection[ir.Node], opset: int) -> ir.Model:
    """Its inputs are the tensors that come from outside, and its outputs those that go there, all with fixed shapes."""
    inside = set(nodes)
    copies: dict[ir.Value, ir.Value] = {}
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="fragment")

    def copy_of(value: ir.Value) -> ir.Value:
        if value not in copies:
            name = f"t{len(copies)}"
            if value.const_value is not None:
                copies[value] = new_constant(value.const_value.numpy(), name)
                graph.register_initializer(copies[value])
            else:
                copies[value] = ir.Value(name=name, type=value.type, shape=ir.Shape(shape_of(value)))
        return copies[value]

    for node in nodes:
        inputs, outputs = [each and copy_of(each) for each in node.inputs], list(map(copy_of, node.outputs))
        graph.append(ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()), outputs=outputs))
        leaving = (value for value in node.outputs if not value.uses() or not inside.issuperset(value.consumers()))
        graph.outputs.extend(map(copy_of, leaving))
    read = dict.fromkeys(value for node in graph for value in operands(node))
    graph.inputs.extend(value for value in read if value.producer() is None and value.const_value is None)
    graph.sort()
    return ir.Model(graph, ir_version=IR_VERSION)
