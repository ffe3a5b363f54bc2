"""Solves each dense layer of a student again, by least squares, to give what the teacher's layer gives.

The layers are taken in order, so each also makes up for the errors of those before it (He et al. 2017). A late layer
has thousands of unknowns and few positions in an image, so it would overfit. Its ridge is therefore chosen on
images that are held out.
"""

import math
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.core.record import Tensors
from deploykit.onnxkit.nodes import name_of
from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, TorchTensors, Weights
from deploykit.passes.prune.recovery.operators import window_of
from deploykit.passes.prune.recovery.teacher import Teacher
from deploykit.passes.prune.student import Student

# These are set by judgement. They trade the refit's time and memory against how much it fits the images' noise.
_MOST_POSITIONS = 16384  # A layer is solved on at most this many of its output positions.
_FOLDS = 4  # One of these is held out.
_RIDGES = (1e-3, 1e-2, 3e-2, 0.1, 0.3, 1, 3, 10, 100)  # As shares of each input's energy.
_NEGLIGIBLE_ERROR = 1e-4  # A layer whose relative error is below this lies ahead of all the pruning.


class _Targets(NamedTuple):
    """Some positions in a layer's output for one batch, and the teacher's values there."""

    positions: tuple[Tensor, ...]
    values: Tensor


@torch.no_grad()
def refit(teacher: Teacher, student: Student, network: Network, round_number: int) -> None:
    """Replaces the weights of the student's network."""
    per_fold = math.ceil(teacher.sample_batches / _FOLDS)
    numbers = range(round_number * per_fold, (round_number + 1) * per_fold)
    folds = teacher.images.folds(_FOLDS)
    batches = [feeds for fold in folds for feeds in fold.batches(Purpose.REFIT, numbers, teacher.batch_size)]
    draws = torch.Generator().manual_seed(teacher.images.seed + round_number)
    channels = {name: student.channels[name] for name, layer in network.layers.items() if is_dense(layer)}
    targets = [_sample_targets(teacher, feeds, channels, _MOST_POSITIONS // len(batches), draws) for feeds in batches]

    # All the batches advance together, and wait at each layer until it has been solved.
    for visits in zip(*map(network.walk, batches), strict=True):
        layer, _ = visits[0]
        name = name_of(layer.outputs[0])
        if name not in channels:
            continue
        old = network.weights[name]
        wanted = [of_batch.pop(name) for of_batch in targets]
        windows = (_windows(layer, inputs[0], old.kernel) for _, inputs in visits)
        patches = torch.cat([each[own.positions].flatten(1) for each, own in zip(windows, wanted, strict=True)])
        held_out = sum(len(own.values) for own in wanted[:per_fold])
        network.weights[name] = _solved(patches, torch.cat([own.values for own in wanted]), old, held_out)
        for _, inputs in visits:
            inputs[1:] = network.weights[name]


def _sample_targets(
    teacher: Teacher, feeds: TorchTensors, channels: Tensors, count: int, draws: torch.Generator
) -> dict[str, _Targets]:
    """Returns these channels of the teacher's tensors, each at up to `count` random positions."""
    targets = {}

    def sample(name: str, output: Tensor) -> None:
        if name in channels:
            channels_last = output.movedim(1, -1)
            grid = channels_last.shape[:-1]
            chosen = torch.randperm(math.prod(grid), generator=draws)[:count].sort().values
            positions = torch.unravel_index(chosen.to(output.device), grid)
            targets[name] = _Targets(positions, channels_last[positions][:, channels[name]])

    teacher.network(feeds, watch=sample)
    return targets


def _windows(layer: ir.Node, x: Tensor, kernel: Tensor) -> Tensor:
    """Returns a view of what each output reads. Its axes are the row, the output position, the taps and the channel."""
    strides, dilations, pads = window_of(layer, x.ndim - 2)
    windows = functional.pad(x, pads) if any(pads) else x
    for axis, (taps, stride, dilation) in enumerate(zip(kernel.shape[2:], strides, dilations, strict=True), start=2):
        windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    return windows.movedim(1, -1)


def _solved(patches: Tensor, targets: Tensor, old: Weights, held_out: int) -> Weights:
    """Returns the weights of a ridge regression from the patches to the targets, which starts from the `old` ones.

    The first `held_out` rows choose the ridge, and then all the rows are fitted.
    """
    channels_last = old.kernel.movedim(1, -1)
    errors = targets - functional.linear(patches, channels_last.flatten(1), old.bias)
    if errors.norm() <= _NEGLIGIBLE_ERROR * targets.norm():
        return old
    mean_patch, mean_error = patches.mean(0), errors.mean(0)
    patches, errors = patches - mean_patch, errors - mean_error
    testing = _NormalEquations.of(patches[:held_out], errors[:held_out])
    fitting = _NormalEquations.of(patches[held_out:], errors[held_out:])
    both = _NormalEquations(testing.gram + fitting.gram, testing.cross_products + fitting.cross_products)

    energies = both.gram.diagonal()
    energies = energies + _RIDGES[0] * energies.mean() + torch.finfo(torch.float32).tiny
    best_ridge, least_error = _RIDGES[0], math.inf
    for ridge in _RIDGES:
        error = testing.squared_error(fitting.solution(ridge * energies))
        if error >= least_error:
            break
        best_ridge, least_error = ridge, error

    change = both.solution(best_ridge * energies).T.float()
    kernel_change = change.reshape(channels_last.shape).movedim(-1, 1)
    return Weights(old.kernel + kernel_change, old.bias + mean_error - change @ mean_patch)


class _NormalEquations(NamedTuple):
    """The sums of a least-squares problem: the inputs' products with themselves, and with the outputs."""

    gram: Tensor
    cross_products: Tensor

    @classmethod
    def of(cls, inputs: Tensor, outputs: Tensor) -> "_NormalEquations":
        return cls((inputs.T @ inputs).double(), (inputs.T @ outputs).double())

    def solution(self, ridge: Tensor) -> Tensor:
        return torch.cholesky_solve(self.cross_products, torch.linalg.cholesky(self.gram + ridge.diag()))

    def squared_error(self, solution: Tensor) -> float:
        """Returns the squared error of a solution, less that of a solution of zeros."""
        return float((solution * (self.gram @ solution - 2 * self.cross_products)).sum())
