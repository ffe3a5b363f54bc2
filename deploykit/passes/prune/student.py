"""The graph that is being pruned, with the record of which of the unpruned graph's channels it still has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Tensors
from deploykit.onnxkit.nodes import name_of, operands, shape_of, sole_reader
from deploykit.passes.prune.choosing import Chooser, Saliency
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.cuts import LayerCut, find_cuts
from deploykit.passes.prune.layers import is_dense, is_layer, standardize_layers
from deploykit.passes.prune.narrowing import Narrowing
from deploykit.passes.rewrite.simplify import tidied
from deploykit.targets.costs import CostModel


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

    def without(self, narrowing: Narrowing, cuts: Sequence[LayerCut], feeds: Tensors) -> "Student":
        """Returns the student without these channels and layers. This one's graph is used up."""
        outputs = [node.outputs[0] for node in self.model.graph if is_layer(node)]
        channels = {output: self.channels[name_of(output)][narrowing.kept_channels(output)] for output in outputs}
        narrowing.apply()
        for cut in cuts:
            was_a_sum = cut.readers[0].op_type == "Add"
            cut.apply()
            if was_a_sum:
                _stand_for_the_sum(cut.readers[0])
        model = tidied(self.model, feeds)
        remaining = {value.name for node in model.graph for value in node.outputs}
        return Student(model, {name_of(value): own for value, own in channels.items() if value.name in remaining})

    def copy(self, feeds: Tensors) -> "Student":
        return Student(tidied(self.model, feeds), self.channels)

    def greatest_speedup(self, cost: CostModel, feeds: Tensors) -> float:
        """Returns the speedup from removing all that one round can remove."""
        trial = self.copy(feeds)
        coupling = Coupling.of(trial.model.graph)
        # Channels are free, so they go first, and no cut is then credited with what they have saved.
        saliency = Saliency(np.zeros(coupling.unit_count), dict.fromkeys(find_cuts(trial.model.graph), 1))
        chooser = Chooser(coupling, saliency, cost)
        chooser.save(math.inf)
        smallest = trial.without(chooser.narrowing, chooser.cuts, feeds)
        return cost(list(self.model.graph)) / cost(list(smallest.model.graph))


def _stand_for_the_sum(former_add: ir.Node) -> None:
    """Gives the one operand that is left the name of the sum, so that the refit solves its layer for the whole sum."""
    (left,), total = operands(former_add), former_add.outputs[0]
    layer = left.producer()
    if layer is not None and is_dense(layer) and sole_reader(left):
        left.name, total.name = total.name, left.name
