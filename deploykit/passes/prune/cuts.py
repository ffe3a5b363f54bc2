"""The two ways to remove whole layers. Each kernel has a fixed cost, which no narrowing of its channels can save."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.onnxkit.activations import activation_after
from deploykit.onnxkit.nodes import attribute, constant, operands, shape_of, variables
from deploykit.passes.prune.layers import KERNEL, is_dense, is_layer, set_constant


@dataclass(frozen=True)
class Branch:
    """One operand of an Add or a Concat. Removing it also removes the nodes that feed nothing else."""

    join: ir.Node
    lost: ir.Value

    @property
    def readers(self) -> list[ir.Node]:
        """The nodes that will no longer read the lost tensor."""
        return [self.join]

    @property
    def substitutes(self) -> list[ir.Value]:
        """The tensors from which later layers have to make up for it."""
        return [part for part in operands(self.join) if part is not self.lost]

    @property
    def reshaped_layers(self) -> list[ir.Node]:
        """The layers whose number of input channels changes."""
        return list(self.join.outputs[0].consumers()) if self.join.op_type == "Concat" else []

    @property
    def channels_left(self) -> int:
        """How many input channels those layers are left with."""
        return sum(shape_of(part)[1] for part in self.substitutes)

    def apply(self) -> None:
        """Takes the operand out of its join. The nodes that this leaves unread stay in the graph."""
        join, parts, others = self.join, operands(self.join), self.substitutes
        start = sum(shape_of(part)[1] for part in parts[: parts.index(self.lost)])
        channels = slice(start, start + shape_of(self.lost)[1])
        for layer in self.reshaped_layers:
            set_constant(layer, KERNEL, np.delete(np.array(constant(layer, KERNEL)), channels, axis=1))
        join.resize_inputs(len(others))
        for position, part in enumerate(others):
            join.replace_input_with(position, part)
        if len(others) == 1:
            join.op_type = "Identity"
            join.attributes.clear()


@dataclass(frozen=True)
class Bypass:
    """A layer, with any activation, that only dense layers read. They can read its input in its place."""

    layer: ir.Node
    lost: ir.Value

    @property
    def readers(self) -> list[ir.Node]:
        return list(self.lost.consumers())

    @property
    def substitutes(self) -> list[ir.Value]:
        return operands(self.layer)[:1]

    @property
    def reshaped_layers(self) -> list[ir.Node]:
        return self.readers

    @property
    def channels_left(self) -> int:
        return shape_of(self.substitutes[0])[1]

    def apply(self) -> None:
        """Connects the readers to the layer's input. Their kernels are zero until the refit solves them."""
        for reader in self.readers:
            outputs, _, *taps = shape_of(operands(reader)[KERNEL])
            set_constant(reader, KERNEL, np.zeros((outputs, self.channels_left, *taps), np.float32))
            reader.replace_input_with(0, self.substitutes[0])


LayerCut = Branch | Bypass


def find_cuts(graph: ir.Graph) -> Iterator[LayerCut]:
    """Yields the cuts whose loss some later layer can make up for."""
    ahead_of_a_layer: set[ir.Node] = set()
    for node in reversed(graph):
        if is_dense(node) or node in ahead_of_a_layer:
            ahead_of_a_layer.update(node.predecessors())
    for node in graph:
        if node not in ahead_of_a_layer:
            continue
        if _can_lose_an_operand(node):
            parts = operands(node)
            yield from (Branch(node, part) for part in parts if parts.count(part) == 1)
        elif is_layer(node):
            activation = activation_after(node.outputs[0])
            result = activation.output if activation else node.outputs[0]
            keeps_size = shape_of(result)[2:] == shape_of(operands(node)[0])[2:]
            if keeps_size and _is_only_mixed(result):
                yield Bypass(node, result)


def _is_only_mixed(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(map(is_dense, value.consumers()))


def _can_lose_an_operand(node: ir.Node) -> bool:
    parts, output = operands(node), node.outputs[0]
    if len(parts) < 2 or variables(node) != parts or output.is_graph_output() or len(shape_of(output)) < 2:
        return False
    if node.op_type == "Add":
        return all(shape_of(part) == shape_of(output) for part in parts)
    joins_channels = node.op_type == "Concat" and attribute(node, "axis") % len(shape_of(output)) == 1
    return joins_channels and _is_only_mixed(output)


def nodes_freed_by(cut: LayerCut, earlier: Collection[LayerCut], gone: Collection[ir.Node]) -> list[ir.Node]:
    """Returns the nodes that nothing needs after this cut, once the `earlier` ones are made and their nodes `gone`."""
    ended_uses = {(reader, each.lost) for each in (cut, *earlier) for reader in each.readers}
    still_needed = {value for each in (cut, *earlier) if isinstance(each, Bypass) for value in each.substitutes}
    freed: dict[ir.Node, None] = {}

    def is_needed(value: ir.Value) -> bool:
        if value.is_graph_output() or value in still_needed:
            return True
        readers = (node for node in value.consumers() if node not in gone and node not in freed)
        return any((reader, value) not in ended_uses for reader in readers)

    pending = [cut.lost.producer()]
    while pending:
        node = pending.pop()
        if node is not None and node not in freed and node not in gone and not any(map(is_needed, node.outputs)):
            freed[node] = None
            pending += node.predecessors()
    leaves_nothing_to_join = isinstance(cut, Branch) and len(cut.substitutes) == 1
    return [*freed, *cut.readers] if leaves_nothing_to_join else list(freed)
