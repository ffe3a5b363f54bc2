"""Trains a student to give the teacher's outputs, and its feature maps too, as FitNets does (Romero et al. 2015).

The learning rate is steady, and then falls to zero. Up to that fall, a run does not depend on its length. So a longer
run can go on from there, and still ends exactly as if it had started afresh.
"""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.passes.prune.recovery.coordinates import LayerCoordinates
from deploykit.passes.prune.recovery.images import Purpose
from deploykit.passes.prune.recovery.network import Network, TorchTensors, Weights
from deploykit.passes.prune.recovery.teacher import Teacher
from deploykit.passes.prune.student import Student

# These were chosen from short runs on a detector, a classifier and a landmark model, by the error in their outputs.
_RATE = 0.012  # It is multiplied by the relative error of the feature maps, since a close student needs small steps.
_FEATURE_WEIGHT = 4  # The feature maps' loss starts at this many times that of the outputs.
# The rest are set by judgement.
_WARM_UP_STEPS = 20
_STEADY_SHARE = 0.4
_BETAS = (0.9, 0.99)
_FREE_SHARE = 1 / 3  # The first layers are not held to the teacher's. Their maps are large, and so slow to compare.
_BATCHES_FOR_STATISTICS = 8
_GRADIENT_NORM = 1e-3  # Every gradient is scaled down to this, so that no odd batch outweighs the others.
_TINY = 1e-12


def steady_steps(steps: int) -> int:
    """Returns how many of a run's steps come before the learning rate starts to fall."""
    return int(_STEADY_SHARE * steps)


class Distillation:
    """One run. `step` counts the steps that it has taken."""

    def __init__(self, teacher: Teacher, student: Student, network: Network) -> None:
        self.step = 0
        self._teacher = teacher
        self._network = network
        compared = list(network.layers)[int(_FREE_SHARE * len(network.layers)) :]
        self._features = {name: torch.tensor(student.channels[name], device=teacher.images.device) for name in compared}
        self._coordinates: dict[str, LayerCoordinates] = {}
        self._variances: dict[str, Tensor] = {}

        feeds = teacher.images.batch(Purpose.STATISTICS, 0, _BATCHES_FOR_STATISTICS * teacher.batch_size)
        with torch.no_grad():
            self._measure_layers(feeds)
            self._first_losses = self._losses(feeds) + _TINY
        self._rate = _RATE * float(self._first_losses[1].sqrt())
        self._parameters = [each for layer in self._coordinates.values() for each in layer.parameters]
        self._optimizer = torch.optim.Adam(self._parameters, betas=_BETAS, eps=_TINY, fused=True)

    def _measure_layers(self, feeds: TorchTensors) -> None:
        network = self._network
        latest_inputs: list[Any] = []

        def note_inputs(_: ir.Node, inputs: list[Any]) -> None:
            latest_inputs[:] = inputs

        def measure(name: str, output: Tensor) -> None:
            if layer := network.layers.get(name):
                self._coordinates[name] = LayerCoordinates(layer, network.weights[name], latest_inputs[0], output)
                self._variances[name] = output.var() + _TINY

        network(feeds, hook=note_inputs, watch=measure)

    def weights(self) -> dict[str, Weights]:
        return {name: layer.weights() for name, layer in self._coordinates.items()}

    def run(self, steps: int) -> Iterator[None]:
        """Goes on until a run of this length is complete, and yields after each step."""
        teacher = self._teacher
        for feeds in teacher.images.batches(Purpose.DISTILLATION, range(self.step, steps), teacher.batch_size):
            warming = min((self.step + 1) / _WARM_UP_STEPS, 1)
            falling = min((steps - self.step) / (steps - steady_steps(steps)), 1)
            self._optimizer.param_groups[0]["lr"] = self._rate * warming * falling
            output_loss, feature_loss = self._losses(feeds) / self._first_losses
            self._optimizer.zero_grad()
            (output_loss + _FEATURE_WEIGHT * feature_loss).backward()
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, _GRADIENT_NORM, foreach=True)
            if norm.isfinite():  # One overflow would otherwise spoil every weight.
                self._optimizer.step()
            self.step += 1
            yield

    def _losses(self, feeds: TorchTensors) -> Tensor:
        """Returns the loss of the outputs and that of the feature maps."""
        batch = self._teacher.label_batch(feeds, self._features)
        got = self._network(feeds, taps=self._features, weights=self.weights(), choices=batch.choices)
        feature_losses = []
        for name, channels in self._features.items():
            wanted = batch.wanted[name]
            if wanted.shape[1] != len(channels):
                wanted = wanted.movedim(1, -1).index_select(-1, channels).movedim(-1, 1)  # It keeps the channels last.
            feature_losses.append(functional.mse_loss(got[name], wanted) / self._variances[name])
        return torch.stack([self._teacher.output_loss(batch, got), torch.stack(feature_losses).mean()])

    def state(self) -> dict[str, Any]:
        parameters = [each.detach() for each in self._parameters]
        return {"step": self.step, "parameters": parameters, "optimizer": self._optimizer.state_dict()}

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for parameter, saved in zip(self._parameters, state["parameters"], strict=True):
            parameter.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])
