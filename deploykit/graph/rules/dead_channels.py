"""Drops the channels that no layer reads, and those that are always zero. Pruning leaves both behind."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.graph.driver import Driver, Offer
from deploykit.graph.flow import FOREIGN, Flow, layer_of
from deploykit.onnxkit.activations import activation_after
from deploykit.onnxkit.nodes import operands

_MOVES_ZERO = frozenset({"Clip", "Conv", "HardSigmoid", "Sigmoid", "Softplus"})


def dead_channels(node: ir.Node, driver: Driver) -> Iterator[Offer]:
    if (flow := Flow.of(node)) is None or (own := layer_of(node)) is None:
        return
    alive = np.zeros(len(own[1]), bool)
    for mixer in flow.mixers:
        if layer := layer_of(mixer):
            read = flow.carried(operands(mixer)[0])[_any_along(layer[0].kernel, 1)]
            alive[read[read != FOREIGN]] = True
    makers = {maker.op_type for value in flow.tensors if (maker := value.producer()) and maker is not node}
    if not makers & _MOVES_ZERO:
        activation = activation_after(node.outputs[0])
        rectified = activation is not None and [each.op_type for each in activation.nodes] == ["Relu"]
        alive &= _any_along(own[0].kernel, 0) | (own[1] > 0 if rectified else own[1] != 0)
    if alive.any() and not alive.all():
        keep = np.r_[alive, True]  # FOREIGN indexes the last entry.
        yield Offer("dead channels dropped", partial(flow.rebuilt, lambda carried: np.flatnonzero(keep[carried])))


def _any_along(kernel: Array, axis: int) -> Array:
    return np.asarray(kernel.any(tuple(other for other in range(kernel.ndim) if other != axis)))
