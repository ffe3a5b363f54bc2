"""What a graph's last operators say about the meaning of its outputs."""

import onnx_ir as ir

from deploykit.onnxkit.nodes import MOVES_DATA, ancestors, depending_on_input, made_by, name_of, operands

_LAYERS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
_DECIDES = frozenset({"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "TopK"})


def sigmoid_outputs(graph: ir.Graph) -> set[str]:
    """Returns the outputs that are a Sigmoid's values, perhaps reshaped or averaged."""
    found = set()
    for output in graph.outputs:
        value = output
        while node := made_by(value, *MOVES_DATA, "Cast", "GlobalAveragePool", "ReduceMax", "ReduceMean"):
            value = operands(node)[0]
        if made_by(value, "Sigmoid", "HardSigmoid"):
            found.add(name_of(output))
    return found


def decided_outputs(graph: ir.Graph) -> set[str]:
    """Returns the outputs that an argmax, a ranking or a comparison leads to, after the last layer."""
    stop = {node for node in graph if node.op_type in _LAYERS or node.op_type == "Shape"}
    live = depending_on_input(graph)  # A trace also compares sizes, which decides nothing about the values.
    deciding = {node for node in graph if node.op_type in _DECIDES and node.outputs[0] in live}
    return {name_of(output) for output in graph.outputs if not deciding.isdisjoint(ancestors([output], stop))}
