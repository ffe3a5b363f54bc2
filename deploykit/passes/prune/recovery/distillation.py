"""Trains a student to give the teacher's outputs, and its feature maps too, as FitNets does (Romero et al. 2015)."""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.onnxkit.nodes import name_of
from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, TorchTensors, Weights
from deploykit.passes.prune.recovery.operators import OPERATORS
from deploykit.passes.prune.recovery.teacher import Teacher
from deploykit.passes.prune.student import Student

RATE = 0.01
DAMPING = 0.1
FEATURE_WEIGHT = 1.0
POWER = 0.5
FIRST = 3
BETAS = (0.9, 0.99)
_WARM_UP_STEPS = 20
DECAY_SHARE = 0.6


class _Layer:
    """A layer's change in weights, in coordinates where its inputs are centred and white and its outputs of unit size.

    No BatchNorm is left in the graph to condition the training, and these coordinates do that in its place (Desjardins
    et al. 2015). One learning rate then suits every layer of every model.
    """

    def __init__(self, node: ir.Node, start: Weights, x: Tensor, y: Tensor) -> None:
        self._start = start
        self._is_dense = is_dense(node)
        rows = x.movedim(1, -1).reshape(-1, x.shape[1])
        outputs, inputs, *taps = start.kernel.shape
        mean, variance = rows.mean(0), rows.var(0, correction=0)
        spread = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
        if self._is_dense:
            standardized = ((rows - mean) / spread).double()
            eigenvalues, vectors = torch.linalg.eigh(standardized.T @ standardized / len(rows))
            damping = DAMPING + inputs / len(rows)
            self._whitening = ((vectors * (eigenvalues.clamp(min=0) + damping) ** -POWER) @ vectors.T).float() / spread
            self._mean = mean
        else:
            groups = len(mean) // inputs
            by_output = lambda each: each.reshape(groups, 1, inputs).repeat_interleave(outputs // groups, 0)
            self._whitening = by_output(1 / spread)
            self._mean = by_output(mean)
        output_variance = y.movedim(1, -1).reshape(-1, outputs).var(0, correction=0)
        self._bias_scale = (output_variance + 0.01 * output_variance.mean()).sqrt()
        self._kernel_scale = self._bias_scale[:, None, None] / math.sqrt(max(inputs * math.prod(taps), 64))
        self._bias_scale = self._bias_scale / 4
        self.kernel_change = x.new_zeros(outputs, math.prod(taps), inputs, requires_grad=True)
        self.bias_change = x.new_zeros(outputs, requires_grad=True)

    def weights(self) -> Weights:
        scaled = self.kernel_change * self._kernel_scale
        change = scaled @ self._whitening if self._is_dense else scaled * self._whitening
        bias = self._start.bias + self._bias_scale * self.bias_change - (change * self._mean).sum((1, 2))
        channels_last = self._start.kernel.movedim(1, -1)
        return Weights((change.reshape(channels_last.shape) + channels_last).movedim(-1, 1), bias)


class Distillation:
    def __init__(self, teacher: Teacher, student: Student, network: Network) -> None:
        self._teacher = teacher
        self._network = network
        self.step = 0
        device = teacher.images.device
        names = list(network.layers)
        self._features = {
            name: torch.tensor(student.channels[name], device=device) for name in names[len(names) // FIRST :]
        }
        feeds = teacher.images.batch(Purpose.MEASURING, 0, 4 * teacher.batch_size)
        self._layers: dict[str, _Layer] = {}
        self._variances: dict[str, Tensor] = {}

        def measure(node: ir.Node, inputs: list[Any]) -> None:
            if (name := name_of(node.outputs[0])) in network.layers:
                y = OPERATORS[node.op_type](node, *inputs)
                self._layers[name] = _Layer(node, network.weights[name], inputs[0], y)
                self._variances[name] = y.var() + 1e-12

        with torch.no_grad():
            network(feeds, hook=measure)
            self._first_losses = self._losses(feeds) / torch.tensor([4, 1], device=device)
        self._parameters = [
            each for layer in self._layers.values() for each in (layer.kernel_change, layer.bias_change)
        ]
        self._optimizer = torch.optim.Adam(self._parameters, betas=BETAS, fused=True)

    def weights(self) -> dict[str, Weights]:
        return {name: layer.weights() for name, layer in self._layers.items()}

    def _losses(self, feeds: TorchTensors) -> Tensor:
        lesson = self._teacher.lesson(feeds, self._features)
        got = self._network(feeds, taps=self._features, weights=self.weights(), choices=lesson.choices)
        feature_losses = []
        for name, channels in self._features.items():
            wanted = lesson.wanted[name]
            if wanted.shape[1] != len(channels):
                wanted = wanted.movedim(1, -1).index_select(-1, channels).movedim(-1, 1)
            feature_losses.append(functional.mse_loss(got[name], wanted) / self._variances[name])
        return torch.stack([self._teacher.output_loss(lesson, got), torch.stack(feature_losses).mean()])

    def run(self, steps: int) -> Iterator[None]:
        teacher = self._teacher
        for feeds in teacher.images.batches(Purpose.DISTILLATION, range(self.step, steps), teacher.batch_size):
            rate = RATE * min((self.step + 1) / _WARM_UP_STEPS, 1) * min((steps - self.step) / (DECAY_SHARE * steps), 1)
            self._optimizer.param_groups[0]["lr"] = rate
            output_loss, feature_loss = self._losses(feeds) / self._first_losses
            self._optimizer.zero_grad()
            (output_loss + FEATURE_WEIGHT * feature_loss).backward()
            torch.nn.utils.clip_grad_norm_(self._parameters, 1e-3, foreach=True)
            self._optimizer.step()
            self.step += 1
            yield
