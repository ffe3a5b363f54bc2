"""Finds the channels that equalization may scale, and the ones that it must scale by the same factor.

A channel can be scaled for free if only operators that commute with a positive factor lie between the layer that makes
it and the layers that read it. It keeps one id all along that way, and channels that meet in an Add share an id.
"""

from itertools import count

import numpy as np
import onnx_ir as ir

from deploykit.core.disjoint_sets import DisjointSets
from deploykit.core.record import Array
from deploykit.onnxkit.nodes import operands, shape_of
from deploykit.passes.quantize.layers import has_weights
from deploykit.passes.rewrite.channels import links_to
from deploykit.passes.rewrite.reading import channels_of

UNSCALABLE = 0  # This is the id of every channel that cannot be scaled.


def channel_ids(graph: ir.Graph) -> dict[ir.Value, Array]:
    """Returns an id for each channel of each tensor. All the channels with one id must be scaled alike."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    unused_ids = count(UNSCALABLE + 1)
    ids = {value: [next(unused_ids) for _ in channels_of(value)] for value in values if len(shape_of(value)) > 1}

    read_by_subgraphs = [value for node in graph.all_nodes() if node.graph is not graph for value in operands(node)]
    unscalable = [*graph.inputs, *graph.outputs, *read_by_subgraphs]
    scaled_alike = DisjointSets[int]()
    for node in graph:
        if has_weights(node) or node.op_type == "Shape":
            continue  # Weights can take up any factor on either side, and a Shape reads no values.
        linked_inputs = set()
        for output in node.outputs:
            links = [link for link in links_to(output) if link.can_scale]
            if not links:
                unscalable.append(output)
            for link in links:
                linked_inputs.add(link.source)
                for before, after in zip(link.read, link.write, strict=True):
                    scaled_alike.join(ids[link.source][before], ids[output][after])
        unscalable += [value for value in operands(node) if value not in linked_inputs]

    for value in unscalable:
        for channel_id in ids.get(value, ()):
            scaled_alike.join(UNSCALABLE, channel_id)
    return {value: np.array([scaled_alike.representative(each) for each in own], int) for value, own in ids.items()}
