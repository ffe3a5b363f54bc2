"""Solves each dense layer of a student again, by least squares, to give what the teacher's layer gives.

The layers are taken in order, so each also makes up for the errors of those before it (He et al. 2017).
"""

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.onnxkit.nodes import name_of
from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, Weights
from deploykit.passes.prune.recovery.operators import window_of
from deploykit.passes.prune.recovery.teacher import Teacher
from deploykit.passes.prune.student import Student

# These are set by judgement. They trade the refit's time and memory against how much it fits the images' noise.
_PIXELS = 64 * 256**2
_MOST_POSITIONS = 16384  # A layer is solved on at most this many of its output positions.
_RIDGE = 1e-3  # This share of each input's energy pulls its weights towards those that the layer has.
_RIDGE_PER_UNKNOWN = 0.05  # The share grows by this times the unknowns for each equation.


@torch.no_grad()
def refit(teacher: Teacher, student: Student, network: Network, round_number: int) -> None:
    """Replaces the weights of the student's network."""
    images = teacher.images
    feeds = images.batch(Purpose.REFIT, round_number, images.count_for(_PIXELS, fewest=8, most=384))
    dense_layers = {name for name, layer in network.layers.items() if is_dense(layer)}
    draws = torch.Generator().manual_seed(images.seed + round_number)
    positions: dict[str, tuple[Tensor, ...]] = {}
    targets: dict[str, Tensor] = {}

    def sample_target(name: str, output: Tensor) -> None:
        if name in dense_layers:
            channels_last = output.movedim(1, -1)
            grid = channels_last.shape[:-1]
            chosen = torch.randperm(math.prod(grid), generator=draws)[:_MOST_POSITIONS].sort().values
            positions[name] = torch.unravel_index(chosen.to(output.device), grid)
            targets[name] = channels_last[positions[name]][:, student.channels[name]]

    def solve_layer(node: ir.Node, inputs: list[Any]) -> None:
        if (name := name_of(node.outputs[0])) in dense_layers:
            x, kernel, bias = inputs
            patches = _windows(node, x, kernel)[positions[name]].flatten(1)
            network.weights[name] = _solved(patches, targets.pop(name), Weights(kernel, bias))
            inputs[1:] = network.weights[name]

    teacher.network(feeds, watch=sample_target)
    network(feeds, hook=solve_layer)


def _windows(layer: ir.Node, x: Tensor, kernel: Tensor) -> Tensor:
    """Returns a view of what each output reads. Its axes are the row, the output position, the taps and the channel."""
    strides, dilations, pads = window_of(layer, x.ndim - 2)
    windows = functional.pad(x, pads) if any(pads) else x
    for axis, (taps, stride, dilation) in enumerate(zip(kernel.shape[2:], strides, dilations, strict=True), start=2):
        windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    return windows.movedim(1, -1)


def _as_rows(kernel: Tensor) -> Tensor:
    """Returns a kernel as a matrix whose columns are in the order of `_windows`."""
    return kernel.movedim(1, -1).flatten(1)


def _solved(patches: Tensor, targets: Tensor, old: Weights) -> Weights:
    """Returns the weights of a ridge regression from the patches to the targets, which starts from the `old` ones."""
    equations, unknowns = patches.shape
    residuals = targets - functional.linear(patches, _as_rows(old.kernel), old.bias)
    mean_patch = patches.mean(0)
    centred = patches - mean_patch
    gram = (centred.T @ centred).double()
    energies = gram.diagonal() + _RIDGE * gram.diagonal().mean() + torch.finfo(torch.float32).tiny
    ridge = (_RIDGE + _RIDGE_PER_UNKNOWN * unknowns / equations) * energies
    change = torch.linalg.solve(gram + ridge.diag(), (centred.T @ residuals).double()).T.float()
    kernel_change = change.reshape(old.kernel.movedim(1, -1).shape).movedim(-1, 1)
    return Weights(old.kernel + kernel_change, old.bias + residuals.mean(0) - change @ mean_patch)
