"""Decides where Q/DQ goes, so that a runtime fuses it into the layers and passes INT8 between them."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import onnx_ir as ir

from deploykit.core.disjoint_sets import DisjointSets
from deploykit.onnxkit.activations import activation_before
from deploykit.onnxkit.int8_paths import layers_behind, moves_int8, skip_input, upstream
from deploykit.onnxkit.nodes import operands
from deploykit.onnxkit.operators import Trait, has_trait
from deploykit.targets.base import Int8Support


def inputs_of(convs: Iterable[ir.Node]) -> list[ir.Value]:
    """Returns the tensors that these convolutions read, each once."""
    return list(dict.fromkeys(operands(conv)[0] for conv in convs))


def skip_inputs(adds: Iterable[ir.Node]) -> list[ir.Value]:
    return list(map(skip_input, adds))


def groups_sharing_a_scale(values: Collection[ir.Value]) -> list[list[ir.Value]]:
    """Groups these INT8 tensors. Two must share a scale if operators that only move data connect them."""
    sharing = DisjointSets[ir.Value]()
    for value in values:
        for source in upstream(value):
            sharing.join(value, source)
    return sharing.groups(values)


def data_movement_nodes(graph: ir.Graph, layers: Collection[ir.Node]) -> list[ir.Node]:
    """Returns the nodes, such as a Concat, that move data for INT8 layers alone. The last in the graph comes first."""
    int8_readers = set(layers)
    found = []
    for node in reversed(graph):
        if not moves_int8(node) or any(value.is_graph_output() for value in node.outputs):
            continue
        if int8_readers.issuperset(node.successors()):
            int8_readers.add(node)
            found.append(node)
    return found


def residual_adds(graph: ir.Graph, convs: Collection[ir.Node], quantized: Collection[ir.Value]) -> list[ir.Node]:
    """Returns each Add of an INT8 convolution's result and a tensor that is quantized anyway.

    If such an Add reads that tensor in INT8, it can fuse into the convolution.
    """
    int8_convs = set(convs)
    found = []
    for node in graph:
        if node.op_type != "Add":
            continue
        in_float = [value for value in operands(node) if value not in quantized]
        if len(in_float) != 1:
            continue
        activation = activation_before(in_float[0])
        before_activation = activation.input if activation else in_float[0]
        if before_activation.producer() in int8_convs:
            found.append(node)
    return found


def int8_neighbours(convs: Collection[ir.Node]) -> dict[ir.Node, set[ir.Node]]:
    """Returns, for each convolution, the others that it would share an INT8 tensor with.

    Two are neighbours if both read the tensor, or if one writes it and the other reads it. A convolution with no
    neighbour needs a conversion to INT8 for itself alone.
    """
    readers_of: dict[ir.Value, set[ir.Node]] = defaultdict(set)
    for conv in convs:
        for value in upstream(operands(conv)[0]):
            readers_of[value].add(conv)
    neighbours: dict[ir.Node, set[ir.Node]] = {conv: set() for conv in convs}
    for value, readers in readers_of.items():
        writers = layers_behind(value) & neighbours.keys()
        for reader in readers:
            neighbours[reader] |= (readers | writers) - {reader}
        for writer in writers:
            neighbours[writer] |= readers - {writer}
    return neighbours


def quantized_outputs(
    graph: ir.Graph, convs: Collection[ir.Node], later_convs: Collection[ir.Node], support: Int8Support
) -> list[ir.Value]:
    """Returns the tensors that exist only as integers, on a target whose INT8 convolutions cannot write floats.

    They are the outputs of `convs`, and whatever is computed from those alone on the way to one of `later_convs`.
    ONNX Runtime has an integer operator for each node on that way, and so converts nothing between the layers.
    """
    if support.has_float_outputs:
        return []
    on_the_way = set(later_convs)
    for node in reversed(graph):
        runs_in_integers = has_trait(node, Trait.RUNS_IN_INTEGERS) or moves_int8(node)
        if runs_in_integers and not on_the_way.isdisjoint(node.successors()):
            on_the_way.add(node)

    int8_convs = set(convs)
    outputs: dict[ir.Value, None] = {}
    for node in graph:
        is_between_layers = node in on_the_way and node.op_type != "Conv"
        sources = operands(node) if node.op_type in ("Add", "Concat", "Mul") else operands(node)[:1]
        if node in int8_convs or (is_between_layers and all(value in outputs for value in sources)):
            outputs |= dict.fromkeys(node.outputs)
    return list(outputs)
