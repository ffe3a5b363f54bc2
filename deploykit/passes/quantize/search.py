"""Chooses the convolutions that run in INT8, by sensitivity analysis and partial quantization (Wu et al. 2020).

`measure_sensitivity` quantizes one layer at a time, and measures how far the model's outputs move. `LayerChooser` then
moves the layers with the most error for the time that INT8 saves back to float. "Work" always means multiply-adds.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from deploykit.core.parallel import ordered_map
from deploykit.core.plan import Plan
from deploykit.core.progress import Progress
from deploykit.core.record import Array
from deploykit.data.batches import Batch, ImageSet
from deploykit.onnxkit.lowering import apply_plan
from deploykit.onnxkit.nodes import operands
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.work import multiply_adds
from deploykit.passes.quantize import placement
from deploykit.passes.quantize.calibration import SETTINGS_TO_TRY, Calibration
from deploykit.passes.quantize.plan_writing import write_plan, write_sensitivity_plan
from deploykit.targets.costs import CostModel
from deploykit.tasks.base import Task

# These five are set by judgement. They trade the time of an export against the noise in the measured errors.
_SENSITIVITY_WORK = 5e11  # The multiply-adds to spend. It is a count and not a time, so that the result is repeatable.
_SETTINGS_WORK = _SENSITIVITY_WORK / 4  # The multiply-adds to spend on comparing the calibration settings.
_FEWEST_IMAGES = 4
_MOST_IMAGES = 96
_MORE_IMAGES = 4  # The layers that are measured again get this many times more images.


@dataclass(frozen=True)
class LayerGroup:
    """The convolutions that read one tensor. They share its Q/DQ, so they are measured and chosen together.

    For TensorRT, each residual Add is a group too, since the rounding of its skip input is a choice of its own.
    """

    layers: tuple[ir.Node, ...]
    error: float  # The output error with this group alone in INT8, as a share of the sum over all groups.

    @property
    def error_per_layer(self) -> float:
        return self.error / len(self.layers)


def work_of(nodes: Collection[ir.Node]) -> int:
    return sum(map(multiply_adds, nodes))


def measure_sensitivity(calibration: Calibration, task: Task, images: ImageSet, progress: Progress) -> list[LayerGroup]:
    """Groups the quantizable layers by their input, and measures the output error with each group alone in INT8."""
    readers_of = defaultdict(list)
    for conv in calibration.quantizable:
        readers_of[operands(conv)[0]].append(conv)
    groups = [*readers_of.values(), *([add] for add in calibration.adds)]

    def errors_on(batches: Sequence[Batch], own_groups: Sequence[list[ir.Node]], description: str) -> Array:
        plans = (write_sensitivity_plan(calibration, layers) for layers in own_groups)
        measured = _output_errors(calibration.model, plans, task, batches)
        return np.array(list(progress.track(measured, description, len(own_groups))))

    remeasured_count = int(calibration.support.remeasured_share * len(groups))
    trials = len(groups) + _MORE_IMAGES * remeasured_count
    first = _affordable_batches(calibration.model, images, _SENSITIVITY_WORK, trials=trials)
    errors = errors_on(first, groups, "Ranking layers")

    # Only the groups with much error for their work can be chosen, so those alone are measured on more images.
    more = (
        list(islice(images.first(_MOST_IMAGES), len(first), (1 + _MORE_IMAGES) * len(first)))
        if remeasured_count
        else []
    )
    if more:
        work = np.array([work_of(layers) for layers in groups])
        likely = np.argsort(-errors / (work + work.mean()), kind="stable")[:remeasured_count]
        added = errors_on(more, [groups[index] for index in likely], "Ranking the worst layers")
        errors[likely] = (errors[likely] + added) * len(first) / (len(first) + len(more))
    shares = errors / (sum(errors) or 1)
    return [LayerGroup(tuple(layers), float(share)) for layers, share in zip(groups, shares, strict=True)]


class LayerChooser:
    """Chooses the INT8 layers for a CPU. It starts from INT8, and moves the worst group to float at each turn.

    Some layers save less time in INT8 than it takes to quantize their input. They pay only beside an INT8 neighbour,
    which shares that conversion, so they move to float together with their last one. Those that have none start in
    float, whatever the limit.
    """

    def __init__(self, groups: Sequence[LayerGroup], cost: CostModel, fallback_copies: float = 0) -> None:
        """`fallback_copies` is how often the target copies a tensor between an INT8 layer and a float one."""
        self._groups = groups
        self._convs = [conv for group in groups for conv in group.layers]
        self._error = {conv: group.error_per_layer for group in groups for conv in group.layers}
        self._neighbours = placement.int8_neighbours(self._convs)

        work = {conv: float(multiply_adds(conv)) for conv in self._convs}
        time_saved = {conv: cost.int8_saving(conv) for conv in self._convs}
        self._needs_neighbour = {conv for conv in self._convs if time_saved[conv] < cost.conversion(operands(conv)[0])}

        # A float layer among INT8 ones loses its saving, and also adds a conversion on each side. The limit is stated
        # in work, so that time is charged as work too, at the model's average rate. If INT8 saves 1 ms on 100 M
        # multiply-adds, then 0.01 ms of conversions uses up as much of the part that may be float as 1 M of them do.
        work_per_microsecond = total(work, self._convs) / total(time_saved, self._convs)
        self._time_lost: dict[ir.Node, float] = {}
        self._charged_work: dict[ir.Node, float] = {}
        for conv in self._convs:
            conversion_time = fallback_copies * (cost.conversion(operands(conv)[0]) + cost.conversion(conv.outputs[0]))
            self._time_lost[conv] = time_saved[conv] + conversion_time
            self._charged_work[conv] = work[conv] + conversion_time * work_per_microsecond
        self._conversion_work = total(self._charged_work, self._convs) - total(work, self._convs)

    def choose(self, least_int8_work: float, *, is_strict: bool = False) -> list[ir.Node]:
        """Returns the convolutions that stay in INT8, when they must hold at least this many multiply-adds.

        A move to float costs time, but the limit is on work. So the groups are ranked once by their error for the time
        lost and once by their error for the work, and the choice that leaves less error is returned.
        With `is_strict`, the limit also holds for the layers that have no neighbour.
        """
        start = {
            conv for conv in self._convs if is_strict or self._neighbours[conv] or conv not in self._needs_neighbour
        }
        # The total and the floor both include every conversion, so the room between them is still the spare work.
        least_charged_work = least_int8_work + self._conversion_work
        by_time = self._choose_greedily(start, self._time_lost, least_charged_work)
        by_work = self._choose_greedily(start, self._charged_work, least_charged_work)
        best = min(by_time, by_work, key=lambda in_int8: total(self._error, in_int8))
        return [conv for conv in self._convs if conv in best]

    def _choose_greedily(
        self, start: set[ir.Node], price: Mapping[ir.Node, float], least_charged_work: float
    ) -> set[ir.Node]:
        """Makes the move to float that removes the most error for its price, until the limit allows no move."""
        in_int8 = set(start)
        while True:
            spare_work = total(self._charged_work, in_int8) - least_charged_work
            moves = (self._leaving_with(group, in_int8) for group in self._groups)
            allowed = [convs for convs in moves if convs and total(self._charged_work, convs) <= spare_work]
            if not allowed:
                return in_int8
            in_int8 -= max(allowed, key=lambda convs: total(self._error, convs) / total(price, convs))

    def _leaving_with(self, group: LayerGroup, in_int8: set[ir.Node]) -> set[ir.Node]:
        """Returns the group's INT8 layers, and the layers that need an INT8 neighbour and have only these."""
        leaving = in_int8.intersection(group.layers)
        neighbours = {other for conv in leaving for other in self._neighbours[conv]}
        at_risk = neighbours & in_int8 & self._needs_neighbour
        left_alone = {conv for conv in at_risk if leaving.issuperset(self._neighbours[conv] & in_int8)}
        return leaving | left_alone


def best_plan(calibration: Calibration, layers: Collection[ir.Node], task: Task, images: ImageSet) -> Plan:
    """Writes one plan for each of the calibration settings, and returns the one with the least output error."""
    plans = [write_plan(calibration, layers, settings) for settings in SETTINGS_TO_TRY]
    batches = _affordable_batches(calibration.model, images, _SETTINGS_WORK, trials=len(plans))
    errors = list(_output_errors(calibration.model, plans, task, batches))
    return plans[int(np.argmin(errors))]


def _output_errors(model: ir.Model, plans: Iterable[Plan], task: Task, batches: Sequence[Batch]) -> Iterator[float]:
    """Yields, for each plan, the task's distance between the outputs under that plan and the float model's."""
    float_outputs = list(ordered_map(Session(model, pooled=True), (batch.feeds for batch in batches)))

    def error_of(planned_model: ir.Model) -> float:
        session = Session(planned_model, pooled=True)
        pairs = zip(batches, float_outputs, strict=True)
        return sum(task.distance(expected, session(batch.feeds)) for batch, expected in pairs)

    return ordered_map(error_of, (apply_plan(model, plan) for plan in plans))


def _affordable_batches(model: ir.Model, images: ImageSet, work: float, trials: int) -> list[Batch]:
    """Returns as many images as the model can run `trials` times in about `work` multiply-adds."""
    work_per_batch = work_of(list(model.graph)) * trials
    image_count = work * images.batch_size / work_per_batch
    return list(images.first(int(np.clip(image_count, _FEWEST_IMAGES, _MOST_IMAGES))))


def total(figures: Mapping[ir.Node, float], layers: Collection[ir.Node]) -> float:
    return math.fsum(figures[layer] for layer in layers)  # It is exact, so a set's order cannot change a choice.
