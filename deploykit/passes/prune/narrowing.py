"""Removes units of channels from a graph, in place. Every tensor keeps its name."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.onnxkit.nodes import MEASURED_SHAPE, constant, operands, shape_of
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.layers import BIAS, KERNEL, is_dense, is_layer, set_constant
from deploykit.passes.rewrite.draft import with_channels


class Narrowing:
    """A choice of units to keep. `resize` tries it on the shapes alone, which is all that a cost model reads."""

    def __init__(self, coupling: Coupling) -> None:
        self._units = coupling.units
        self.is_kept = np.ones(coupling.unit_count, bool)
        # A grouped layer that is tried with one group looks dense, so the dense ones are noted beforehand.
        self._dense_layers = set(filter(is_dense, nodes_around(coupling.units)))

    def kept_channels(self, value: ir.Value) -> Array:
        """Returns, for each channel that the tensor had, whether it is kept."""
        return np.asarray(self.is_kept[self._units[value]])

    def resize(self, tensors: Iterable[ir.Value]) -> None:
        """Gives these tensors, and the layers that read or write them, the shapes that they will have."""
        tensors = list(tensors)
        for value in tensors:
            value.meta[MEASURED_SHAPE] = with_channels(shape_of(value), int(self.kept_channels(value).sum()))
        for layer in filter(is_layer, nodes_around(tensors)):
            source, kernel, bias = operands(layer)
            input_channels, output_channels = shape_of(source)[1], shape_of(layer.outputs[0])[1]
            _, inputs_per_group, *taps = shape_of(kernel)
            if layer in self._dense_layers:
                inputs_per_group = input_channels
            else:
                layer.attributes["group"] = ir.AttrInt64("group", input_channels // inputs_per_group)
            kernel.meta[MEASURED_SHAPE] = (output_channels, inputs_per_group, *taps)
            bias.meta[MEASURED_SHAPE] = (output_channels,)

    def apply(self) -> None:
        """Cuts the weights and the other constants down to the kept channels."""
        narrowed = [value for value in self._units if not self.kept_channels(value).all()]
        self.resize(narrowed)
        for node in nodes_around(narrowed):
            if is_layer(node):
                self._narrow_layer(node)
            elif node.op_type == "Slice":
                self._move_bounds(node)
            elif node.op_type == "Split":
                self._set_split_sizes(node)
            elif node.op_type in ("Reshape", "Resize"):
                self._set_output_shape(node)
            else:
                self._narrow_channel_constants(node)

    def _narrow_layer(self, layer: ir.Node) -> None:
        kernel, bias = constant(layer, KERNEL), constant(layer, BIAS)
        assert kernel is not None and bias is not None
        if layer in self._dense_layers:
            kernel = kernel[:, self.kept_channels(operands(layer)[0])]
        outputs = self.kept_channels(layer.outputs[0])
        set_constant(layer, KERNEL, kernel[outputs])
        set_constant(layer, BIAS, bias[outputs])

    def _move_bounds(self, node: ir.Node) -> None:
        source = operands(node)[0]
        is_kept = self.kept_channels(source)
        for position in (1, 2):  # These are the starts and the ends.
            bounds, axes = np.array(constant(node, position)), constant(node, 3)
            for index, axis in enumerate(range(len(bounds)) if axes is None else axes):
                if axis % len(shape_of(source)) == 1:
                    bounds[index] = is_kept[: int(bounds[index])].sum()
            set_constant(node, position, bounds)

    def _set_split_sizes(self, split: ir.Node) -> None:
        split.attributes.pop("num_outputs", None)
        split.resize_inputs(2)
        set_constant(split, 1, np.array([shape_of(piece)[1] for piece in split.outputs], np.int64))

    def _set_output_shape(self, node: ir.Node) -> None:
        position = 1 if node.op_type == "Reshape" else 3
        sizes = constant(node, position)
        if sizes is not None and sizes.size and sizes[1] > 0:  # Otherwise the node works the channels out itself.
            set_constant(node, position, np.array(with_channels(sizes.tolist(), shape_of(node.outputs[0])[1])))

    def _narrow_channel_constants(self, node: ir.Node) -> None:
        """Narrows each constant that has a value for every channel, such as a PRelu's slopes."""
        output = node.outputs[0]
        is_kept = self.kept_channels(output)
        for position in range(len(node.inputs)):
            array = constant(node, position)
            if array is None or array.dtype.kind != "f":
                continue
            # Broadcasting aligns the last axes, but a BatchNorm's vectors always run along the channels.
            axis = 0 if node.op_type == "BatchNormalization" else array.ndim - len(shape_of(output)) + 1
            if axis >= 0 and array.shape[axis] == len(is_kept):
                set_constant(node, position, array.compress(is_kept, axis))


def nodes_around(tensors: Iterable[ir.Value]) -> list[ir.Node]:
    """Returns the nodes that write or read these tensors, each once."""
    nodes = (node for value in tensors for node in (value.producer(), *value.consumers()))
    return [node for node in dict.fromkeys(nodes) if node is not None]
