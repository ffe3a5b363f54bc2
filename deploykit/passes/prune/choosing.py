"""Chooses what to remove: again and again, whatever adds the least error for the time that it saves."""

import heapq
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.onnxkit.nodes import shape_of
from deploykit.passes.prune.branches import Branch, find_branches, nodes_only_for
from deploykit.passes.prune.coupling import Coupling, Family
from deploykit.passes.prune.narrowing import Narrowing, nodes_around
from deploykit.targets.costs import CostModel


class Saliency(NamedTuple):
    """The output error that removing each thing alone would add."""

    of_units: Array
    of_branches: Mapping[Branch, float]


class _Offer(NamedTuple):
    error: float
    saving: float  # In the cost model's microseconds.
    accept: Callable[[], None]


class Chooser:
    """Makes one round of choices. It changes the shapes in the graph, and leaves the weights for `narrowing.apply`."""

    def __init__(self, coupling: Coupling, saliency: Saliency, cost: CostModel) -> None:
        self.narrowing = Narrowing(coupling)
        self.removed_branches: list[Branch] = []
        self._families = coupling.families
        self._saliency = saliency
        self._cost = cost
        self._gone: set[ir.Node] = set()

    def save(self, wanted: float) -> float:
        """Chooses until `wanted` microseconds are saved or nothing is left to remove, and returns the saving."""
        bidders = [partial(self._offer_channels, family) for family in self._families]
        bidders += [partial(self._offer_branch, branch) for branch in self._saliency.of_branches]
        # One choice changes the others' savings a little, so an offer is made anew when it reaches the top.
        queue = [(0.0, index) for index in range(len(bidders))]
        saved = 0.0
        while queue and saved < wanted:
            _, index = heapq.heappop(queue)
            offer = bidders[index]()
            if offer is None or offer.saving <= 0:
                continue
            price = offer.error / offer.saving
            if not queue or price <= queue[0][0]:
                offer.accept()
                saved += offer.saving
            heapq.heappush(queue, (price, index))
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
        return _Offer(float(errors[dropped].sum()), before - after, partial(set_kept, False))

    def _offer_branch(self, branch: Branch) -> _Offer | None:
        join = branch.join
        # A branch's saliency was measured with the others of its join in place, so a join loses one in a round.
        if join in self._gone or any(earlier.join is join for earlier in self.removed_branches):
            return None
        nodes = nodes_only_for(branch, self.removed_branches, self._gone)
        join_goes_too = len(join.inputs) == 2
        saving = self._cost([*nodes, join] if join_goes_too else nodes)
        if join.op_type == "Concat":
            share = shape_of(branch.operand)[1] / shape_of(join.outputs[0])[1]
            saving += share * sum(map(self._cost.working_time, join.outputs[0].consumers()))

        def accept() -> None:
            self.removed_branches.append(branch)
            self._gone.update(nodes)

        return _Offer(self._saliency.of_branches[branch], saving, accept)


def greatest_speedup(graph: ir.Graph, cost: CostModel) -> float:
    """Returns about the speedup from removing all that can be removed. It leaves the graph's shapes changed."""
    time = cost(list(graph))
    coupling = Coupling.of(graph)
    # With the branches last, no channel's saving is counted a second time.
    saliency = Saliency(np.zeros(coupling.unit_count), dict.fromkeys(find_branches(graph), 1))
    saved = Chooser(coupling, saliency, cost).save(math.inf)
    return time / max(time - saved, cost([next(iter(graph))]))
