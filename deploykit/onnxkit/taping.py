"""Adds to a graph the nodes that were recorded on one of onnx-ir's tapes."""

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from deploykit.onnxkit.nodes import new_constant, operands, unused_name


def integers(*numbers: int) -> ir.Value:
    """Returns a new constant, such as a shape or a list of axes."""
    return new_constant(np.array(numbers, np.int64))


def slice_along(tape: Tape, value: ir.Value, start: int, stop: int, *, axis: int) -> ir.Value:
    """Records a Slice that takes `start:stop` along one axis, and returns its output."""
    bounds = map(integers, (start, stop, axis))
    return tape.op("Slice", [value, *bounds])


def append_as_module(graph: ir.Graph, tape: Tape, module: str) -> None:
    """Appends the tape's nodes, named as PyTorch would name those of a module called `module`.

    The names matter, because `provenance.stamp` reads each node's module path from its name. The unnamed constants that
    the nodes read become initializers. The caller must sort the graph if an older node reads a new one.
    """
    for node in tape.nodes:
        node.name = f"/{module}/{node.op_type}_{len(graph)}"
        for value in operands(node):
            if value.name is None:
                value.name = unused_name(f"{node.name}/c", graph.initializers)
                graph.register_initializer(value)
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}/{index}"
        graph.append(node)
