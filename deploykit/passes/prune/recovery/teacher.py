"""The unpruned graph, and how far a student is from it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deploykit.core.record import Tensors
from deploykit.passes.prune.recovery.images import Purpose, TrainingImages
from deploykit.passes.prune.recovery.network import Network, TorchTensors, Weights
from deploykit.passes.prune.student import Student
from deploykit.tasks.base import Task

# A batch has the pixels of eight images of 256 by 256. It is set by judgement: a CPU runs smaller ones less efficiently.
_BATCH_PIXELS = 8 * 256**2
_MEASURING_BATCHES = 8


class Lesson(NamedTuple):
    """A batch, with the teacher's outputs and any inner tensors that were asked for."""

    feeds: TorchTensors
    wanted: TorchTensors
    choices: TorchTensors


class Teacher:
    def __init__(self, unpruned: Student, task: Task, images: TrainingImages, example: Tensors) -> None:
        self.task = task
        self.images = images
        self.batch_size = images.count_for(_BATCH_PIXELS, fewest=2, most=32)
        self._example = example
        self.network = self.network_of(unpruned)

    def network_of(self, student: Student) -> Network:
        return Network(student.model, self._example, self.images.device)

    @torch.no_grad()
    def lesson(self, feeds: TorchTensors, taps: Collection[str] = ()) -> Lesson:
        wanted = self.network(feeds, taps={*taps, *self.network.choices})
        return Lesson(feeds, wanted, {name: wanted[name] for name in self.network.choices})

    def output_loss(self, lesson: Lesson, got: TorchTensors) -> Tensor:
        errors = self.task.distillation_errors(lesson.wanted, got)
        return torch.stack([each.square().sum() for each in errors]).sum()

    @torch.no_grad()
    def error_of(self, network: Network, weights: Mapping[str, Weights] | None = None) -> float:
        """Returns a student's output loss on batches that are always the same, and that it is never fitted to."""
        total = 0.0
        for feeds in self.images.batches(Purpose.MEASURING, range(_MEASURING_BATCHES), self.batch_size):
            lesson = self.lesson(feeds)
            total += float(self.output_loss(lesson, network(feeds, weights=weights, choices=lesson.choices)))
        return total / _MEASURING_BATCHES
