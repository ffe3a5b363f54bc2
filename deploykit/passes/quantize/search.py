"""Chooses the convolutions that run in INT8, by sensitivity analysis and partial quantization (Wu et al. 2020).

`measure_sensitivity` quantizes one layer at a time, and measures how far the model's outputs move. `LayerChooser` then
moves the layers with the most error for the time that INT8 saves back to float. "Work" always means multiply-adds.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.parallel import ordered_map
from deploykit.core.plan import Plan
from deploykit.core.progress import Progress
from deploykit.data.batches import Batch, ImageSet
from deploykit.onnxkit.lowering import apply_plan
from deploykit.onnxkit.nodes import operands
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.work import multiply_adds
from deploykit.passes.quantize import placement
from deploykit.passes.quantize.calibration import SETTINGS_TO_TRY, Calibration
from deploykit.passes.quantize.fusion import Fusions
from deploykit.passes.quantize.plan_writing import write_plan, write_sensitivity_plan
from deploykit.targets.costs import CostModel
from deploykit.tasks.base import Task

# These four are set by judgement. They trade the time of an export against the noise in the measured errors.
_SENSITIVITY_WORK = 5e11  # The multiply-adds to spend. It is a count and not a time, so that the result is repeatable.
_SETTINGS_WORK = _SENSITIVITY_WORK / 4  # The multiply-adds to spend on comparing the calibration settings.
_FEWEST_IMAGES = 4
_MOST_IMAGES = 96

_NEXT_TO_NOTHING = 1e-9  # The price of a move that costs nothing or gains time, so that it comes first.


@dataclass(frozen=True)
class LayerGroup:
    """The convolutions that read one tensor. They share its Q/DQ, so they are measured and chosen together."""

    convs: tuple[ir.Node, ...]
    error: float  # The output error with this group alone in INT8, as a share of the sum over all groups.

    @property
    def error_per_conv(self) -> float:
        return self.error / len(self.convs)


def work_of(nodes: Collection[ir.Node]) -> int:
    return sum(map(multiply_adds, nodes))


def measure_sensitivity(calibration: Calibration, task: Task, images: ImageSet, progress: Progress) -> list[LayerGroup]:
    """Groups the quantizable layers by their input, and measures the output error with each group alone in INT8."""
    readers_of = defaultdict(list)
    for conv in calibration.quantizable:
        readers_of[operands(conv)[0]].append(conv)
    groups = list(readers_of.values())

    plans = (write_sensitivity_plan(calibration, convs) for convs in groups)
    batches = _affordable_batches(calibration.model, images, _SENSITIVITY_WORK, trials=len(groups))
    measured = _output_errors(calibration.model, plans, task, batches)
    errors = list(progress.track(measured, "Ranking layers", len(groups)))
    total_error = sum(errors) or 1
    return [LayerGroup(tuple(convs), error / total_error) for convs, error in zip(groups, errors, strict=True)]


class _Move(NamedTuple):
    """Some layers that could go from INT8 to float together."""

    convs: set[ir.Node]
    error: float  # The share of the error that this removes.
    work: float
    time: float  # The microseconds that it adds in all. They are negative where INT8 loses time.
    reformat_time: float  # The part of those that comes from reformats.


class LayerChooser:
    """Chooses the INT8 layers greedily. It starts from INT8, and moves the worst group to float at each turn.

    Some layers save less time in INT8 than it takes to quantize their input. They pay only beside an INT8 neighbour,
    which shares that conversion, so they move to float together with their last one. Those that have none start in
    float, whatever the limit.
    """

    def __init__(
        self, groups: Sequence[LayerGroup], cost: CostModel, fallback_copies: float = 0, fusions: Fusions | None = None
    ) -> None:
        """A move to float adds conversions, which one of the last two arguments accounts for.

        `fallback_copies` is how often a CPU copies a tensor between an INT8 layer and a float one. `fusions` tells
        where TensorRT has to reformat, which depends on the layers that are in float already.
        """
        self._fusions = fusions
        self._conversion_time = cache(cost.conversion)
        self._groups = groups
        self._convs = [conv for group in groups for conv in group.convs]
        self._error = {conv: group.error_per_conv for group in groups for conv in group.convs}
        self._neighbours = placement.int8_neighbours(self._convs)

        work = {conv: float(multiply_adds(conv)) for conv in self._convs}
        time_saved = {conv: cost.int8_saving(conv) for conv in self._convs}
        self._needs_neighbour = {conv for conv in self._convs if time_saved[conv] < cost.conversion(operands(conv)[0])}

        # A float layer among INT8 ones loses its saving, and also adds a conversion on each side. The limit is stated
        # in work, so that time is charged as work too, at the model's average rate. If INT8 saves 1 ms on 100 M
        # multiply-adds, then 0.01 ms of conversions uses up as much of the part that may be float as 1 M of them do.
        self._work_per_microsecond = _total(work, self._convs) / _total(time_saved, self._convs)
        self._time_lost: dict[ir.Node, float] = {}
        self._charged_work: dict[ir.Node, float] = {}
        for conv in self._convs:
            conversion_time = fallback_copies * (cost.conversion(operands(conv)[0]) + cost.conversion(conv.outputs[0]))
            self._time_lost[conv] = time_saved[conv] + conversion_time
            self._charged_work[conv] = work[conv] + conversion_time * self._work_per_microsecond
        self._conversion_work = _total(self._charged_work, self._convs) - _total(work, self._convs)

    def choose(self, least_int8_work: float, *, is_strict: bool = False, latency: float | None = None) -> list[ir.Node]:
        """Returns the convolutions that stay in INT8, when they must hold at least this many multiply-adds.

        A move to float costs time, but the limit is on work. So the groups are ranked once by their error for the time
        lost and once by their error for the work, and the better choice is returned.

        With `is_strict`, the limit holds even for layers that lose time in INT8. Given the model's `latency`, a move
        is made only if it removes a larger share of the error than it adds to that latency.
        """
        start = {
            conv for conv in self._convs if is_strict or self._neighbours[conv] or conv not in self._needs_neighbour
        }
        # The total and the floor both include every conversion, so the room between them is still the spare work.
        least_charged_work = least_int8_work + self._conversion_work

        def by_time(move: _Move) -> float:
            return move.error / max(move.time, _NEXT_TO_NOTHING)

        def by_work(move: _Move) -> float:
            return move.error / max(move.work + move.reformat_time * self._work_per_microsecond, _NEXT_TO_NOTHING)

        def loss(in_int8: set[ir.Node]) -> float:
            time = self._reformat_time(in_int8) - _total(self._time_lost, in_int8)
            return _total(self._error, in_int8) + (time / latency if latency else 0)

        choices = (self._choose_greedily(start, merit, least_charged_work, latency) for merit in (by_time, by_work))
        best = min(choices, key=loss)
        return [conv for conv in self._convs if conv in best]

    def _choose_greedily(
        self, in_int8: set[ir.Node], merit: Callable[[_Move], float], least_charged_work: float, latency: float | None
    ) -> set[ir.Node]:
        """Makes the move to float that has the most merit, until the limit or the latency allows no move."""
        while True:
            spare_work = _total(self._charged_work, in_int8) - least_charged_work
            moves = self._moves(in_int8, spare_work)
            allowed = [move for move in moves if latency is None or move.error > move.time / latency]
            if not allowed:
                return in_int8
            in_int8 = in_int8 - max(allowed, key=merit).convs

    def _moves(self, in_int8: set[ir.Node], spare_work: float) -> Iterator[_Move]:
        """Yields each move to float that takes no more than the spare work."""
        reformat_time = self._reformat_time(in_int8)
        for group in self._groups:
            convs = self._leaving_with(group, in_int8)
            work = _total(self._charged_work, convs)
            if convs and work <= spare_work:
                added = self._reformat_time(in_int8 - convs) - reformat_time
                yield _Move(convs, _total(self._error, convs), work, _total(self._time_lost, convs) + added, added)

    def _reformat_time(self, in_int8: set[ir.Node]) -> float:
        return math.fsum(map(self._conversion_time, self._fusions.reformatted(in_int8))) if self._fusions else 0

    def _leaving_with(self, group: LayerGroup, in_int8: set[ir.Node]) -> set[ir.Node]:
        """Returns the group's INT8 layers, and the layers that need an INT8 neighbour and have only these."""
        leaving = in_int8.intersection(group.convs)
        neighbours = {other for conv in leaving for other in self._neighbours[conv]}
        at_risk = neighbours & in_int8 & self._needs_neighbour
        left_alone = {conv for conv in at_risk if leaving.issuperset(self._neighbours[conv] & in_int8)}
        return leaving | left_alone


def best_plan(calibration: Calibration, convs: Collection[ir.Node], task: Task, images: ImageSet) -> Plan:
    """Writes one plan for each of the calibration settings, and returns the one with the least output error."""
    plans = [write_plan(calibration, convs, settings) for settings in SETTINGS_TO_TRY]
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


def _total(figures: Mapping[ir.Node, float], convs: Collection[ir.Node]) -> float:
    return math.fsum(figures[conv] for conv in convs)  # This sum is exact, so a set's order cannot change a choice.
