"""The graph that is being pruned, with the record of which of the unpruned graph's channels it still has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Tensors
from deploykit.onnxkit.nodes import name_of, shape_of
from deploykit.passes.prune.branches import Branch, remove_branch
from deploykit.passes.prune.layers import is_layer, standardize_layers
from deploykit.passes.prune.narrowing import Narrowing
from deploykit.passes.rewrite.simplify import tidied


@dataclass(frozen=True)
class Student:
    """In distillation, the student is the small model that learns from a large one, the teacher."""

    model: ir.Model
    # Each layer's output has the name of the teacher's tensor that it stands for. These are its channels there.
    channels: Tensors

    @classmethod
    def unpruned(cls, model: ir.Model, feeds: Tensors) -> "Student":
        copy = tidied(model, feeds)
        standardize_layers(copy.graph)
        copy = tidied(copy, feeds)
        outputs = [node.outputs[0] for node in copy.graph if is_layer(node)]
        return cls(copy, {name_of(output): np.arange(shape_of(output)[1]) for output in outputs})

    def without(self, narrowing: Narrowing, branches: Sequence[Branch], feeds: Tensors) -> "Student":
        """Returns the student without these channels and branches. This one's graph is used up."""
        outputs = [node.outputs[0] for node in self.model.graph if is_layer(node)]
        channels = {output: self.channels[name_of(output)][narrowing.kept_channels(output)] for output in outputs}
        narrowing.apply()
        for branch in branches:
            remove_branch(branch)
        model = tidied(self.model, feeds)
        remaining = {value.name for node in model.graph for value in node.outputs}
        return Student(model, {name_of(value): own for value, own in channels.items() if value.name in remaining})
