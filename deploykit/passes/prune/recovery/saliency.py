"""Estimates the output error that removing each unit of channels, or each branch, would add.

Each gets a gate, which moves its values towards what the next layer could put in their place. The estimate is the
diagonal of the Gauss-Newton matrix for those gates: the squared gradient of a random projection of the output errors.
That is Taylor importance (Molchanov et al. 2019) with no need of labels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from deploykit.onnxkit.nodes import operands
from deploykit.passes.prune.branches import Branch
from deploykit.passes.prune.choosing import Saliency
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, TorchTensors
from deploykit.passes.prune.recovery.teacher import Teacher

_BATCHES = 8  # Set by judgement. More would steady the ranking, and each takes as long as two steps of distillation.
# This share of each channel's variance is taken for noise. Several channels go in one round, and with no such ridge,
# each of two equal ones would count on the other.
_RIDGE = 0.1


def measure_saliency(
    teacher: Teacher, network: Network, coupling: Coupling, branches: Sequence[Branch], round_number: int
) -> Saliency:
    images = teacher.images
    gates = _Gates(network, coupling, branches, images.device)
    noise = torch.Generator().manual_seed(images.seed + round_number)
    numbers = range(round_number * _BATCHES, (round_number + 1) * _BATCHES)
    totals = torch.zeros(coupling.unit_count + len(branches), device=images.device)
    for feeds in images.batches(Purpose.SALIENCY, numbers, teacher.batch_size):
        values, outputs = gates.run(feeds)
        errors = teacher.task.distillation_errors({name: each.detach() for name, each in outputs.items()}, outputs)
        projections = [(each * torch.randn(each.shape, generator=noise).to(each.device)).sum() for each in errors]
        (gradients,) = torch.autograd.grad(torch.stack(projections).sum(), values)
        totals += gradients.square().sum(0)
    of_units, of_branches = np.split(totals.cpu().numpy(), [coupling.unit_count])
    return Saliency(of_units, dict(zip(branches, of_branches.tolist(), strict=True)))


class _Gates:
    """Runs a network with a gate of zero on every unit and branch, in each copy of the graph's batch."""

    def __init__(self, network: Network, coupling: Coupling, branches: Sequence[Branch], device: torch.device) -> None:
        self._network = network
        self._count = coupling.unit_count + len(branches)
        self._device = device
        self._units_read = {
            layer: torch.tensor(coupling.units[operands(layer)[0]], device=device)
            for layer in filter(is_dense, network.layers.values())
        }
        self._gate_of = {branch: coupling.unit_count + index for index, branch in enumerate(branches)}

    def run(self, feeds: TorchTensors) -> tuple[Tensor, TorchTensors]:
        """Returns the gates and the outputs."""
        copies = self._network.copies_in(feeds)
        gates = torch.zeros(copies, self._count, device=self._device, requires_grad=True)

        def gated(x: Tensor, own_gates: Tensor, lost: Tensor) -> Tensor:
            by_row = own_gates.repeat_interleave(len(x) // copies, 0)
            return torch.addcmul(x, lost, by_row.reshape(*by_row.shape, *[1] * (x.ndim - 2)))

        def insert_gates(node: ir.Node, inputs: list[Any]) -> None:
            if node in self._units_read:
                inputs[0] = gated(inputs[0], gates[:, self._units_read[node]], _unpredictable(inputs[0].detach()))
            for position, operand in enumerate(operands(node)):
                if (index := self._gate_of.get(Branch(node, operand))) is not None:
                    inputs[position] = gated(inputs[position], gates[:, [index]], _centred(inputs[position].detach()))

        return gates, self._network(feeds, hook=insert_gates)


def _centred(x: Tensor) -> Tensor:
    """Returns what is lost with a tensor, since a bias can stand in for each channel's mean."""
    return x - x.mean([0, *range(2, x.ndim)], keepdim=True)


def _unpredictable(x: Tensor) -> Tensor:
    """Returns the part of each channel that a regression on the others cannot give. The refit makes up for the rest."""
    channels_last = _centred(x).movedim(1, -1)
    rows = channels_last.reshape(-1, x.shape[1])
    covariance = rows.T @ rows
    ridge = (_RIDGE + x.shape[1] / len(rows)) * covariance.diagonal() + 1e-12
    precision: Tensor = torch.linalg.inv((covariance + ridge.diag()).double())
    return (channels_last @ (precision / precision.diagonal()).float()).movedim(-1, 1)
