"""The unpruned graph, and how far a student is from it."""

import math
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
# A round takes its statistics on this many batches, or on more if that is needed for this many images. With only a
# handful of images, a channel looks predictable from the others just because those scenes lack what it detects.
_SAMPLE_BATCHES = 8
_SAMPLE_IMAGES = 64
_MOST_SAMPLE_PIXELS = 64 * 640**2  # The refit holds its sample in memory, so above 640 pixels it has fewer images.
_MOST_MISMATCH = 0.02  # This relative error leaves room for a GPU's TF32, which has ten bits of mantissa.


class LabelledBatch(NamedTuple):
    """A batch, with the teacher's outputs and any inner tensors that were asked for."""

    feeds: TorchTensors
    wanted: TorchTensors
    choices: TorchTensors


class Teacher:
    def __init__(self, unpruned: Student, task: Task, images: TrainingImages, example: Tensors) -> None:
        self.task = task
        self.images = images
        self.batch_size = images.count_for(_BATCH_PIXELS, fewest=2, most=32)
        sample_images = images.count_for(_MOST_SAMPLE_PIXELS, fewest=1, most=_SAMPLE_IMAGES)
        self.sample_batches = max(_SAMPLE_BATCHES, math.ceil(sample_images / self.batch_size))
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
    def label_batch(self, feeds: TorchTensors, taps: Collection[str] = ()) -> LabelledBatch:
        wanted = self.network(feeds, taps={*taps, *self.network.choices})
        return LabelledBatch(feeds, wanted, {name: wanted[name] for name in self.network.choices})

    def output_loss(self, batch: LabelledBatch, got: TorchTensors) -> Tensor:
        """Returns the task's loss, as a mean over the batch's images."""
        errors = self.task.distillation_errors(batch.wanted, got)
        return torch.stack([each.square().sum() for each in errors]).sum() / len(next(iter(batch.feeds.values())))

    @torch.no_grad()
    def error_of(self, network: Network, weights: Mapping[str, Weights] | None = None) -> float:
        """Returns a student's output loss on batches that are always the same, and that it is never fitted to."""
        total = 0.0
        for feeds in self.images.batches(Purpose.MEASURING, range(self.sample_batches), self.batch_size):
            batch = self.label_batch(feeds)
            total += float(self.output_loss(batch, network(feeds, weights=weights, choices=batch.choices)))
        return total / self.sample_batches


def _cannot_follow(where: str) -> DeploykitError:
    return DeploykitError(
        f"--speedup retrains the graph in PyTorch, which does not reproduce {where}.",
        "Drop --speedup, and please report this model.",
    )
