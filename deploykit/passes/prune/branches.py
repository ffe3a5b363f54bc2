"""Finds and removes whole branches. Each kernel has a fixed cost, which no narrowing of its channels can save."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.onnxkit.nodes import attribute, constant, operands, shape_of, variables
from deploykit.passes.prune.layers import KERNEL, is_dense, set_constant


class Branch(NamedTuple):
    """One operand of an Add or a Concat. Removing it also removes the nodes that feed nothing else."""

    join: ir.Node
    operand: ir.Value

    @property
    def channels(self) -> slice:
        """Where the operand lies among the channels of a Concat."""
        parts = operands(self.join)
        start = sum(shape_of(part)[1] for part in parts[: parts.index(self.operand)])
        return slice(start, start + shape_of(self.operand)[1])


def find_branches(graph: ir.Graph) -> Iterator[Branch]:
    """Yields the branches whose loss some later layer can make up for."""
    ahead_of_a_layer: set[ir.Node] = set()
    for node in reversed(graph):
        if is_dense(node) or node in ahead_of_a_layer:
            ahead_of_a_layer.update(node.predecessors())
    for node in graph:
        if node in ahead_of_a_layer and _can_lose_an_operand(node):
            parts = operands(node)
            yield from (Branch(node, part) for part in parts if parts.count(part) == 1)


def _can_lose_an_operand(node: ir.Node) -> bool:
    parts, output = operands(node), node.outputs[0]
    if len(parts) < 2 or variables(node) != parts or output.is_graph_output() or len(shape_of(output)) < 2:
        return False
    if node.op_type == "Add":
        return all(shape_of(part) == shape_of(output) for part in parts)
    joins_channels = node.op_type == "Concat" and attribute(node, "axis") % len(shape_of(output)) == 1
    return joins_channels and all(map(is_dense, output.consumers()))


def nodes_only_for(branch: Branch, removed: Collection[Branch], gone: Collection[ir.Node]) -> list[ir.Node]:
    """Returns the nodes that nothing needs without this branch, once the `removed` ones and their nodes are `gone`."""
    unneeded: dict[ir.Node, None] = {}

    def is_needed(value: ir.Value) -> bool:
        readers = (node for node in value.consumers() if node not in gone and node not in unneeded)
        uses = (Branch(reader, value) for reader in readers)
        return value.is_graph_output() or any(use != branch and use not in removed for use in uses)

    pending = [branch.operand.producer()]
    while pending:
        node = pending.pop()
        if node is not None and node not in unneeded and node not in gone and not any(map(is_needed, node.outputs)):
            unneeded[node] = None
            pending += node.predecessors()
    return list(unneeded)


def remove_branch(branch: Branch) -> None:
    """Takes the operand out of its join. The nodes that this leaves unread stay in the graph."""
    join, output = branch.join, branch.join.outputs[0]
    if join.op_type == "Concat":
        for layer in output.consumers():
            set_constant(layer, KERNEL, np.delete(np.array(constant(layer, KERNEL)), branch.channels, axis=1))
    others = [part for part in operands(join) if part is not branch.operand]
    join.resize_inputs(len(others))
    for position, part in enumerate(others):
        join.replace_input_with(position, part)
    if len(others) == 1:
        join.op_type = "Identity"
        join.attributes.clear()
