"""Estimates the output error that removing each unit of channels, or each whole cut, would add.

Each gets a gate, which moves its values towards what the next layer could put in their place. The estimate is the
diagonal of the Gauss-Newton matrix for those gates: the squared gradient of a random projection of the output errors.
That is Taylor importance (Molchanov et al. 2019) with no need of labels.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from deploykit.onnxkit.nodes import operands
from deploykit.passes.prune.choosing import Saliency
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.cuts import LayerCut
from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, TorchTensors
from deploykit.passes.prune.recovery.teacher import Teacher

_BATCHES = 8  # Set by judgement. More would steady the ranking, and each takes as long as two steps of distillation.
# This share of each channel's variance is taken for noise. Several channels go in one round, and with no such ridge,
# each of two equal ones would count on the other.
_CHANNEL_RIDGE = 0.1
_CUT_RIDGE = 0.01


def measure_saliency(
    teacher: Teacher, network: Network, coupling: Coupling, cuts: Sequence[LayerCut], round_number: int
) -> Saliency:
    images = teacher.images
    gates = _Gates(network, coupling, cuts, images.device)
    noise = torch.Generator().manual_seed(images.seed + round_number)
    numbers = range(round_number * _BATCHES, (round_number + 1) * _BATCHES)
    totals = torch.zeros(coupling.unit_count + len(cuts), device=images.device)
    for feeds in images.batches(Purpose.SALIENCY, numbers, teacher.batch_size):
        values, outputs = gates.run(feeds)
        errors = teacher.task.distillation_errors({name: each.detach() for name, each in outputs.items()}, outputs)
        projections = [(each * torch.randn(each.shape, generator=noise).to(each.device)).sum() for each in errors]
        (gradients,) = torch.autograd.grad(torch.stack(projections).sum(), values)
        totals += gradients.square().sum(0)
    of_units, of_cuts = np.split(totals.cpu().numpy(), [coupling.unit_count])
    return Saliency(of_units, dict(zip(cuts, of_cuts.tolist(), strict=True)))


class _Gates:
    """Runs a network with a gate of zero on every unit and cut, in each copy of the graph's batch."""

    def __init__(self, network: Network, coupling: Coupling, cuts: Sequence[LayerCut], device: torch.device) -> None:
        self._network = network
        self._count = coupling.unit_count + len(cuts)
        self._device = device
        self._units_read = {
            layer: torch.tensor(coupling.units[operands(layer)[0]], device=device)
            for layer in filter(is_dense, network.layers.values())
        }
        self._cuts_at: dict[ir.Node, list[tuple[int, LayerCut]]] = defaultdict(list)
        for gate, cut in enumerate(cuts, start=coupling.unit_count):
            for reader in cut.readers:
                self._cuts_at[reader].append((gate, cut))

    def run(self, feeds: TorchTensors) -> tuple[Tensor, TorchTensors]:
        """Returns the gates and the outputs."""
        copies = self._network.copies_in(feeds)
        gates = torch.zeros(copies, self._count, device=self._device, requires_grad=True)

        def gated(x: Tensor, own_gates: Tensor, lost: Tensor) -> Tensor:
            by_row = own_gates.repeat_interleave(len(x) // copies, 0)
            return torch.addcmul(x, lost, by_row.reshape(*by_row.shape, *[1] * (x.ndim - 2)))

        seen: dict[ir.Value | None, Tensor] = {}

        @cache
        def lost_with_channels(value: ir.Value) -> Tensor:
            return _unpredictable_from_each_other(seen[value].detach())

        @cache
        def lost_with(cut: LayerCut) -> Tensor:
            substitutes = torch.cat([seen[value].detach() for value in cut.substitutes], 1)
            return _unpredictable_from(substitutes, seen[cut.lost].detach())

        def insert_gates(node: ir.Node, inputs: list[Any]) -> None:
            seen.update(zip(node.inputs, inputs, strict=True))
            if node in self._units_read:
                inputs[0] = gated(inputs[0], gates[:, self._units_read[node]], lost_with_channels(operands(node)[0]))
            for gate, cut in self._cuts_at[node]:
                position = node.inputs.index(cut.lost)
                inputs[position] = gated(inputs[position], gates[:, [gate]], lost_with(cut))

        return gates, self._network(feeds, hook=insert_gates)


def _centred_rows(x: Tensor) -> Tensor:
    """Returns a row for each position, less each channel's mean, for which a bias can stand in."""
    rows = x.movedim(1, -1).reshape(-1, x.shape[1])
    return rows - rows.mean(0)


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows.reshape(x.movedim(1, -1).shape).movedim(-1, 1)


def _damped_gram(rows: Tensor, ridge: float) -> Tensor:
    """Returns the rows' Gram matrix. Its ridge is larger where the rows are few for the channels."""
    positions, channels = rows.shape
    gram = (rows.T @ rows).double()
    return gram + ((ridge + channels / positions) * gram.diagonal() + 1e-12).diag()


def _unpredictable_from_each_other(x: Tensor) -> Tensor:
    """Returns the part of each channel that a regression on the others cannot give. The refit makes up for the rest."""
    rows = _centred_rows(x)
    precision = torch.linalg.inv(_damped_gram(rows, _CHANNEL_RIDGE))
    return _shaped_like(x, rows @ (precision / precision.diagonal()).float())


def _unpredictable_from(substitutes: Tensor, x: Tensor) -> Tensor:
    """Returns the part of a tensor that a regression on the substitutes, at the same position, cannot give."""
    given, rows = _centred_rows(substitutes), _centred_rows(x)
    weights = torch.linalg.solve(_damped_gram(given, _CUT_RIDGE), (given.T @ rows).double())
    return _shaped_like(x, rows - given @ weights.float())
