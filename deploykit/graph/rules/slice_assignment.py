"""`x[:, a:b] = y` traces to a ScatterND with an index for every element. It is a Concat."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from deploykit.graph.draft import Draft
from deploykit.graph.driver import Driver, Offer
from deploykit.onnxkit.nodes import attribute, constant, operands, shape_of
from deploykit.onnxkit.provenance import origin_of


def slice_assignment(node: ir.Node, driver: Driver) -> Iterator[Offer]:
    indices = constant(node, 1) if node.op_type == "ScatterND" else None
    if indices is None or not indices.size or attribute(node, "reduction", "none") != "none":
        return
    data, _, update = operands(node)
    whole, block = shape_of(data), shape_of(update)
    if len(whole) != len(block) or indices.shape[-1] != indices.ndim - 1 or data.dtype != ir.DataType.FLOAT:
        return
    partial = [axis for axis, size in enumerate(whole) if block[axis] != size]
    corner = indices.reshape(-1, indices.shape[-1])[0]
    if len(partial) != 1 or not np.array_equal(indices - corner, np.moveaxis(np.indices(indices.shape[:-1]), 0, -1)):
        return
    axis, origin = partial[0], origin_of(node)
    start = int(corner[axis]) % whole[axis]

    def build(draft: Draft) -> dict[ir.Value, ir.Value]:
        before, after = range(start), range(start + block[axis], whole[axis])
        left, right = ([draft.slice(data, span, origin, axis)] if span else [] for span in (before, after))
        return {node.outputs[0]: draft.concat([*left, update, *right], origin, axis)}

    yield Offer("slice assignment turned into a Concat", build, required=True)
