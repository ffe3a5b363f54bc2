"""Reads what a graph's operators, above all its last ones, say about the meaning of its outputs."""

import onnx_ir as ir

from deploykit.onnxkit.nodes import depending_on_input, made_by, name_of, operands
from deploykit.onnxkit.operators import Trait, operators_with

# If the input of one of these operators holds probabilities, so does its output.
_KEEPS_PROBABILITIES = operators_with(Trait.MOVES_DATA) | {"Cast", "GlobalAveragePool", "ReduceMax", "ReduceMean"}
# These operators make a decision: their output is an index or a truth value.
_DECIDES = frozenset({"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# If one of these operators reads only decisions and constants, its output is a decision too.
_KEEPS_DECISIONS = operators_with(Trait.MOVES_DATA) | {
    "Add",
    "And",
    "Cast",
    "Div",
    "Expand",
    "Gather",
    "Mod",
    "Mul",
    "Not",
    "Or",
    "Resize",
    "Sub",
    "Where",
}


def sigmoid_outputs(graph: ir.Graph) -> set[str]:
    """Returns the outputs that are a Sigmoid's values, perhaps reshaped or averaged."""
    found = set()
    for output in graph.outputs:
        value = output
        while node := made_by(value, *_KEEPS_PROBABILITIES):
            value = operands(node)[0]
        if made_by(value, "Sigmoid", "HardSigmoid"):
            found.add(name_of(output))
    return found


def decided_outputs(graph: ir.Graph) -> set[str]:
    """Returns the outputs that hold nothing but the results of an argmax, a ranking or a comparison."""
    dependent = depending_on_input(graph)
    decisions: set[ir.Value] = set()
    for node in graph:
        sources = dependent.intersection(operands(node))
        if not sources:
            continue
        if node.op_type == "TopK":
            _, indices = node.outputs
            decisions.add(indices)
        elif node.op_type in _DECIDES or (node.op_type in _KEEPS_DECISIONS and sources <= decisions):
            decisions.update(node.outputs)
    return {name_of(output) for output in graph.outputs if output in decisions}


def has_attention(graph: ir.Graph) -> bool:
    """Returns whether a softmax weights the rows of a matrix product."""
    softmaxes = (node for node in graph if node.op_type == "Softmax")
    return any(reader.op_type in ("MatMul", "Einsum") for node in softmaxes for reader in node.successors())


def has_top_k_or_nms(graph: ir.Graph) -> bool:
    return any(node.op_type in ("TopK", "NonMaxSuppression") for node in graph)


def upsamples(graph: ir.Graph) -> bool:
    return any(node.op_type in ("Resize", "ConvTranspose", "DepthToSpace", "MaxUnpool") for node in graph)
