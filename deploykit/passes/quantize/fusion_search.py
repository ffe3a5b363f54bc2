"""Chooses the INT8 layers for TensorRT, where the price of a float layer is mostly the reformats around it.

That price depends on the layers that are in float already. So float layers come in runs, and at the ends of the graph.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import onnx_ir as ir

from deploykit.onnxkit.work import multiply_adds
from deploykit.passes.quantize.fusion import Fusions
from deploykit.passes.quantize.search import LayerGroup, total
from deploykit.targets.costs import CostModel

_NEXT_TO_NOTHING = 1e-9  # The price of a move that costs nothing or gains time, so that it comes first.


class _Move(NamedTuple):
    """Some layers that could go from INT8 to float together."""

    layers: set[ir.Node]
    error: float  # The share of the remaining squared error that the move removes.
    work: float  # The share of the quantizable work that these layers do.
    time: float  # The share that the move adds to the model's latency. It is negative where INT8 loses time.

    @property
    def pays(self) -> bool:
        """Whether it lowers the product of the latency and the error, which is the root of the squared error."""
        return self.error / 2 > self.time

    @property
    def merit(self) -> float:
        return self.error / max(self.work + self.time, _NEXT_TO_NOTHING)


class FusionChooser:
    """Starts with every layer in INT8, and at each turn moves to float those with the most error for their price."""

    def __init__(self, groups: Sequence[LayerGroup], fusions: Fusions, cost: CostModel, latency: float) -> None:
        """`latency` is that of the whole model in float, by the same cost model."""
        self._groups = groups
        self._fusions = fusions
        self._latency = latency
        self._conversion_time = cache(cost.conversion)
        self._error = {layer: group.error_per_layer for group in groups for layer in group.layers}
        self._work = {layer: float(multiply_adds(layer)) for layer in self._error}
        self._time_saved = {layer: cost.int8_saving(layer) if work else 0 for layer, work in self._work.items()}

    def choose(self, least_int8_work: float, *, only_if_it_pays: bool = False) -> list[ir.Node]:
        """Returns the layers that stay in INT8, when they must hold at least this many multiply-adds.

        An Add has no work, so the limit says nothing about it. It moves only if that pays, and never in full INT8.
        """
        in_int8 = self._fusions.without_idle_adds(self._error.keys())
        all_work = total(self._work, in_int8)
        while least_int8_work < all_work:
            moves = self._moves(in_int8, total(self._work, in_int8) - least_int8_work, all_work)
            allowed = [move for move in moves if move.pays or (move.work and not only_if_it_pays)]
            if not allowed:
                break
            in_int8 -= max(allowed, key=lambda move: move.merit).layers
        return [layer for layer in self._error if layer in in_int8]

    def _moves(self, in_int8: set[ir.Node], spare_work: float, all_work: float) -> Iterator[_Move]:
        error_left = total(self._error, in_int8) or 1
        reformat_time = self._reformat_time(in_int8)
        for group in self._groups:
            if in_int8.isdisjoint(group.layers) or total(self._work, group.layers) > spare_work:
                continue
            staying = self._fusions.without_idle_adds(in_int8.difference(group.layers))
            leaving = in_int8 - staying
            time = total(self._time_saved, leaving) + self._reformat_time(staying) - reformat_time
            error, work = total(self._error, leaving), total(self._work, leaving)
            yield _Move(leaving, error / error_left, work / all_work, time / self._latency)

    def _reformat_time(self, in_int8: set[ir.Node]) -> float:
        return math.fsum(map(self._conversion_time, self._fusions.reformatted(in_int8)))
