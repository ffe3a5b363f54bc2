"""Follows a tensor through the operators that can carry INT8 from one layer to the next."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from deploykit.onnxkit.activations import activation_after, activation_before
from deploykit.onnxkit.nodes import is_nearest, made_by, operands, sole_reader, variables
from deploykit.onnxkit.operators import Trait, has_trait


def moves_int8(node: ir.Node) -> bool:
    """Returns whether the node can pass INT8 on untouched, if its inputs and outputs share one scale."""
    return has_trait(node, Trait.MOVES_INT8) or is_nearest(node)


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """Returns the inputs that hold activations, and not weights, sizes or indices."""
    return variables(node) if node.op_type in ("Add", "Concat") else operands(node)[:1]


def upstream(value: ir.Value) -> Iterator[ir.Value]:
    """Yields the tensor, and each one that reaches it through data-movement operators alone."""
    seen = {value}
    pending = [value]
    while pending:
        tensor = pending.pop()
        yield tensor
        producer = tensor.producer()
        if producer is not None and moves_int8(producer):
            sources = [source for source in data_inputs(producer) if source not in seen]
            pending += sources
            seen.update(sources)


def origins(value: ir.Value) -> list[ir.Value]:
    """Returns the computed tensors whose values data-movement operators bring into this one, or else itself."""
    return [tensor for tensor in upstream(value) if not ((producer := tensor.producer()) and moves_int8(producer))]


def final_readers(value: ir.Value) -> list[ir.Node | None]:
    """Returns the nodes that read a tensor's values, beyond any data-movement operators. None is the graph's output."""
    readers: list[ir.Node | None] = []
    tensors = [value]
    for tensor in tensors:  # The list grows as the values are followed.
        if tensor.is_graph_output():
            readers.append(None)
        for reader in tensor.consumers():
            if moves_int8(reader):
                tensors += [output for output in reader.outputs if output not in tensors]
            elif reader.op_type != "Shape":
                readers.append(reader)
    return readers


class FusedConv(NamedTuple):
    """What TensorRT makes one GPU kernel of: a convolution, its activation, and a residual Add with another.

    The kernel writes INT8 if only Q nodes read `output`, and if `skip` is INT8 too. See "Q/DQ Layer-Placement
    Recommendations" in TensorRT's documentation.
    """

    output: ir.Value
    add: ir.Node | None = None
    skip: ir.Value | None = None  # The Add's other operand.


def fused_with(conv: ir.Node) -> FusedConv:
    """Returns the kernel that a convolution starts."""
    result = _activated(conv.outputs[0])
    add = sole_reader(result)
    if add is None or add.op_type != "Add" or len(set(variables(add))) != 2 or skip_input(add) is result:
        return FusedConv(result)
    return FusedConv(_activated(add.outputs[0]), add, skip_input(add))


def skip_input(add: ir.Node) -> ir.Value:
    """Returns the operand of a residual Add that is not its convolution's. Of two convolutions, the first gets it."""
    first, second = operands(add)
    return second if _is_read_once_from_a_convolution(first) else first


def _activated(value: ir.Value) -> ir.Value:
    activation = activation_after(value)
    return activation.output if activation else value


def _is_read_once_from_a_convolution(value: ir.Value) -> bool:
    activation = None if made_by(value, "Conv") else activation_before(value)
    source = activation.input if activation else value
    return made_by(source, "Conv") is not None and sole_reader(value) is not None


def layers_behind(value: ir.Value) -> set[ir.Node]:
    """Returns the convolutions that reach `value` through elementwise nodes alone."""
    convolutions: set[ir.Node] = set()
    seen: set[ir.Node] = set()
    pending = [value]
    while pending:
        producer = pending.pop().producer()
        if producer is None or producer in seen:
            continue
        seen.add(producer)
        if producer.op_type == "Conv":
            convolutions.add(producer)
        elif has_trait(producer, Trait.FUSES_INTO_LAYER):
            pending += variables(producer)
    return convolutions
