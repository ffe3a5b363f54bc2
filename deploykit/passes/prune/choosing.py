"""Chooses what to remove: again and again, whatever adds the least error for the time that it saves."""

import heapq
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.onnxkit.nodes import operands, shape_of
from deploykit.passes.prune.coupling import Coupling, Family
from deploykit.passes.prune.cuts import Bypass, LayerCut, nodes_freed_by
from deploykit.passes.prune.narrowing import Narrowing, nodes_around
from deploykit.targets.costs import CostModel

# A family's error is raised by its shrinkage in this round, to this power. It is set by judgement.
_SHRINKAGE_POWER = 2


class Saliency(NamedTuple):
    """The output error that removing each thing alone would add."""

    of_units: Array
    of_cuts: Mapping[LayerCut, float]


class _Offer(NamedTuple):
    error: float
    saving: float  # In the cost model's microseconds.
    accept: Callable[[], None]


class Chooser:
    """Makes one round of choices. It changes the shapes in the graph, and leaves the weights for `narrowing.apply`."""

    def __init__(self, coupling: Coupling, saliency: Saliency, cost: CostModel) -> None:
        self.narrowing = Narrowing(coupling)
        self.cuts: list[LayerCut] = []
        self._families = coupling.families
        self._saliency = saliency
        self._cost = cost
        self._gone: set[ir.Node] = set()
        self._beside_a_cut: set[ir.Node] = set()

    def save(self, wanted: float, useful: float = math.inf) -> float:
        """Chooses until `wanted` microseconds are saved or nothing is left to remove, and returns the saving.

        Any saving beyond `useful` counts for nothing, so that the last choice is not a needlessly large one.
        """
        offer_makers = [partial(self._offer_channels, family) for family in self._families]
        offer_makers += [partial(self._offer_cut, cut) for cut in self._saliency.of_cuts]
        # One choice changes the others' savings a little, so an offer is made anew when it reaches the top.
        queue = [(0.0, index) for index in range(len(offer_makers))]
        saved = 0.0
        while queue and saved < wanted:
            _, index = heapq.heappop(queue)
            offer = offer_makers[index]()
            if offer is None or offer.saving <= 0:
                continue
            error_per_saving = offer.error / min(offer.saving, useful - saved)
            if not queue or error_per_saving <= queue[0][0]:
                offer.accept()
                saved += offer.saving
            heapq.heappush(queue, (error_per_saving, index))
        return saved

    def _offer_channels(self, family: Family) -> _Offer | None:
        """Offers the family's least salient units, down to the next count that the target's kernels like."""
        units = family.units[self.narrowing.is_kept[family.units]]
        alignment = self._cost.alignment
        step = alignment // math.gcd(alignment, family.channels_per_unit)
        remaining = (len(units) - 1) // step * step
        if not remaining:
            return None
        errors = self._saliency.of_units
        dropped = units[np.argsort(errors[units], kind="stable")[: len(units) - remaining]]

        def set_kept(is_kept: bool) -> None:
            self.narrowing.is_kept[dropped] = is_kept
            self.narrowing.resize(family.tensors)

        nodes = [node for node in nodes_around(family.tensors) if node not in self._gone]
        before = self._cost(nodes)
        set_kept(False)
        after = self._cost(nodes)
        set_kept(True)
        # Each saliency counts on all the family's other units, so it is too low once many of those have gone too.
        shrinkage = len(family.units) / remaining
        error = float(errors[dropped].sum()) * shrinkage**_SHRINKAGE_POWER
        return _Offer(error, before - after, partial(set_kept, False))

    def _offer_cut(self, cut: LayerCut) -> _Offer | None:
        # A cut's saliency was measured with its neighbours in place, so they stay until the next round.
        neighbourhood = {*cut.readers, *cut.reshaped_layers, *([cut.layer] if isinstance(cut, Bypass) else [])}
        if not neighbourhood.isdisjoint(self._gone) or not neighbourhood.isdisjoint(self._beside_a_cut):
            return None
        freed = nodes_freed_by(cut, self.cuts, self._gone)
        saving = self._cost(freed)
        for layer in cut.reshaped_layers:
            share_left = cut.channels_left / shape_of(operands(layer)[0])[1]
            saving += (1 - share_left) * self._cost.working_time(layer)

        def accept() -> None:
            self.cuts.append(cut)
            self._gone.update(node for node in freed if node not in cut.readers)
            self._beside_a_cut.update(neighbourhood)

        return _Offer(self._saliency.of_cuts[cut], saving, accept)
