"""Estimates the output error that removing each unit of channels, or making each cut, would add.

Each gets a gate, which moves its values towards what the refit could put in their place. The estimate is the diagonal
of the Gauss-Newton matrix for those gates: the squared gradient of a random projection of the output errors. That is
Taylor importance (Molchanov et al. 2019) with no need of labels.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from deploykit.core.record import Array
from deploykit.onnxkit.nodes import operands, shape_of
from deploykit.passes.prune.choosing import Saliency
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.cuts import LayerCut
from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, TorchTensors
from deploykit.passes.prune.recovery.redundancy import Moments, Residual
from deploykit.passes.prune.recovery.teacher import Teacher


class _Regression(NamedTuple):
    """A tensor that is regressed on its substitutes. With none, each of its channels is regressed on the others."""

    lost: ir.Value
    substitutes: tuple[ir.Value, ...] = ()

    @property
    def tensors(self) -> tuple[ir.Value, ...]:
        return (*self.substitutes, self.lost)

    def residual(self, moments: Moments) -> Residual:
        if self.substitutes:
            return moments.last_given_the_first(shape_of(self.lost)[1])
        return moments.each_given_the_others()


def measure_saliency(
    teacher: Teacher, network: Network, coupling: Coupling, cuts: Sequence[LayerCut], round_number: int
) -> Saliency:
    images, count = teacher.images, teacher.sample_batches
    numbers = range(round_number * count, (round_number + 1) * count)
    # The regressions are fitted on other batches than they are used on, or they would look better than they are.
    gates = _Gates(network, coupling, cuts, images.batches(Purpose.STATISTICS, numbers, teacher.batch_size))
    noise = torch.Generator().manual_seed(images.seed + round_number)
    totals = torch.zeros(coupling.unit_count + len(cuts), device=images.device)
    for feeds in images.batches(Purpose.SALIENCY, numbers, teacher.batch_size):
        values = totals.new_zeros(network.copies_in(feeds), len(totals), requires_grad=True)
        outputs = gates.run(feeds, values)
        errors = teacher.task.distillation_errors({name: each.detach() for name, each in outputs.items()}, outputs)
        projections = [(each * torch.randn(each.shape, generator=noise).to(each.device)).sum() for each in errors]
        (gradients,) = torch.autograd.grad(torch.stack(projections).sum(), values)
        totals += gradients.square().sum(0)
    of_units, of_cuts = np.split(totals.cpu().numpy(), [coupling.unit_count])
    return Saliency(of_units, dict(zip(cuts, of_cuts.tolist(), strict=True)))


class _Gate(NamedTuple):
    """What moves one input of a node."""

    position: int  # The input's position among the node's.
    indices: Array  # The gate of each channel, or one for all of them.
    regression: _Regression


class _Gates:
    """Runs a network with a gate on every unit and cut. The constructor fits their regressions on these batches."""

    def __init__(
        self, network: Network, coupling: Coupling, cuts: Sequence[LayerCut], batches: Iterable[TorchTensors]
    ) -> None:
        self._network = network
        self._gates_at: dict[ir.Node, list[_Gate]] = defaultdict(list)
        removable = {value for family in coupling.families for value in family.tensors}
        for layer in filter(is_dense, network.layers.values()):
            if (source := operands(layer)[0]) in removable:
                self._gates_at[layer].append(_Gate(0, coupling.units[source], _Regression(source)))
        for index, cut in enumerate(cuts, start=coupling.unit_count):
            regression = _Regression(cut.lost, tuple(cut.substitutes))
            for reader in cut.readers:
                self._gates_at[reader].append(_Gate(reader.inputs.index(cut.lost), np.array([index]), regression))
        self._residuals = self._fit(batches)

    @torch.no_grad()
    def _fit(self, batches: Iterable[TorchTensors]) -> dict[_Regression, Residual]:
        moments = {gate.regression: Moments() for gates in self._gates_at.values() for gate in gates}
        for feeds in batches:
            seen: dict[ir.Value | None, Tensor] = {}
            for node, inputs in self._network.walk(feeds):
                seen.update(zip(node.inputs, inputs, strict=True))
            for regression, own in moments.items():
                own.add(*(seen[value] for value in regression.tensors))
        return {regression: regression.residual(own) for regression, own in moments.items()}

    def run(self, feeds: TorchTensors, values: Tensor) -> TorchTensors:
        """Returns the outputs. `values` has a row of gates for each copy of the graph's batch."""
        seen: dict[ir.Value | None, Tensor] = {}

        @cache
        def lost_in(regression: _Regression) -> Tensor:
            return self._residuals[regression](*(seen[value].detach() for value in regression.tensors))

        def insert_gates(node: ir.Node, inputs: list[Any]) -> None:
            seen.update(zip(node.inputs, inputs, strict=True))
            for position, indices, regression in self._gates_at.get(node, ()):
                x = inputs[position]
                by_row = values[:, indices].repeat_interleave(len(x) // len(values), 0)
                by_position = by_row.reshape(*by_row.shape, *[1] * (x.ndim - 2))
                inputs[position] = torch.addcmul(x, lost_in(regression), by_position)

        return self._network(feeds, hook=insert_gates)
