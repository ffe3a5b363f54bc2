"""The unpruned graph, and how far a student is from it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.session import Session
from deploykit.passes.prune.recovery.images import Purpose, TrainingImages
from deploykit.passes.prune.recovery.network import Network, TorchTensors, Weights
from deploykit.passes.prune.student import Student
from deploykit.tasks.base import Task

# A batch has the pixels of eight images of 256 by 256. Set by judgement: a CPU is less efficient on fewer.
_BATCH_PIXELS = 8 * 256**2
_MEASURING_BATCHES = 8
_MOST_MISMATCH = 0.02  # This relative error leaves room for a GPU's TF32, which has ten bits of mantissa.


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
        self._require_same_results(unpruned.model)

    @torch.no_grad()
    def _require_same_results(self, model: ir.Model) -> None:
        """Raises unless PyTorch computes each layer as ONNX Runtime does. An operator may have a rare attribute."""
        layers = self.network.layers
        feeds = self.images.batch(Purpose.MEASURING, 0, size=1)
        wanted = Session(model, layers, optimize=False)({name: each.cpu().numpy() for name, each in feeds.items()})
        reached: list[ir.Node] = []
        try:
            got = self.network(feeds, taps=layers, hook=lambda node, _: reached.append(node))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise _cannot_follow(f"{reached[-1].op_type} in {label(reached[-1])}: {error}") from error
        for name, layer in layers.items():
            values = got[name].cpu().numpy()
            allowed = _MOST_MISMATCH * np.linalg.norm(wanted[name])
            if values.shape != wanted[name].shape or not np.linalg.norm(values - wanted[name]) <= allowed:
                raise _cannot_follow(f"the operators ahead of {label(layer)}")

    def network_of(self, student: Student) -> Network:
        return Network(student.model, self._example, self.images.device)

    @torch.no_grad()
    def lesson(self, feeds: TorchTensors, taps: Collection[str] = ()) -> Lesson:
        wanted = self.network(feeds, taps={*taps, *self.network.choices})
        return Lesson(feeds, wanted, {name: wanted[name] for name in self.network.choices})

    def output_loss(self, lesson: Lesson, got: TorchTensors) -> Tensor:
        """Returns the task's loss, as a mean over the batch's images."""
        errors = self.task.distillation_errors(lesson.wanted, got)
        return torch.stack([each.square().sum() for each in errors]).sum() / len(next(iter(lesson.feeds.values())))

    @torch.no_grad()
    def error_of(self, network: Network, weights: Mapping[str, Weights] | None = None) -> float:
        """Returns a student's output loss on batches that are always the same, and that it is never fitted to."""
        total = 0.0
        for feeds in self.images.batches(Purpose.MEASURING, range(_MEASURING_BATCHES), self.batch_size):
            lesson = self.lesson(feeds)
            total += float(self.output_loss(lesson, network(feeds, weights=weights, choices=lesson.choices)))
        return total / _MEASURING_BATCHES


def _cannot_follow(where: str) -> DeploykitError:
    return DeploykitError(
        f"--speedup retrains the graph in PyTorch, which does not reproduce {where}.",
        "Drop --speedup, and please report this model.",
    )
