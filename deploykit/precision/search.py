"""Chooses the convolutions to leave in FP16: those that cause the most output error for the time that INT8 saves."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from deploykit.core.parallel import ordered_map
from deploykit.core.progress import Progress
from deploykit.core.target import CostModel
from deploykit.data.batches import ImageSet
from deploykit.onnxkit.nodes import operands
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.work import multiply_adds
from deploykit.precision import placement
from deploykit.precision.calibration import Calibration
from deploykit.precision.lowering import apply
from deploykit.tasks.base import Task

_WORK_BUDGET = float(
    os.environ.get("WB", 6e11)
)  # Multiply-adds to spend on the ranking. A count, not a time, so that the result is repeatable.
_FEWEST_IMAGES, _MOST_IMAGES = 4, int(os.environ.get("MI", 48))


@dataclass(frozen=True)
class Site:
    """The convolutions that read one tensor. They go to INT8 together, since they share its Q/DQ."""

    convs: tuple[ir.Node, ...]
    error: float = 0


def work_of(nodes: Collection[ir.Node]) -> int:
    return sum(map(multiply_adds, nodes))


def measure_sites(calibration: Calibration, task: Task, images: ImageSet, progress: Progress) -> list[Site]:
    """The output error with each site alone in INT8."""
    model, readers = calibration.model, defaultdict(list)
    for conv in calibration.convs:
        readers[operands(conv)[0]].append(conv)
    affordable = _WORK_BUDGET * images.batch_size / (work_of(list(model.graph)) * len(readers))
    batches = list(images.first(int(np.clip(affordable, _FEWEST_IMAGES, _MOST_IMAGES))))
    exact = Session(model)
    wanted = [exact(batch.feeds) for batch in batches]

    def measured(trial: tuple[list[ir.Node], ir.Model]) -> Site:
        run = Session(trial[1], pooled=True)
        errors = (task.distance(outputs, run(batch.feeds)) for batch, outputs in zip(batches, wanted, strict=True))
        return Site(tuple(trial[0]), sum(errors))

    trials = ((convs, apply(model, calibration.plan(convs, retie=False))) for convs in readers.values())
    sites = list(progress.track(ordered_map(measured, trials), "Ranking layers", len(readers)))
    total = sum(site.error for site in sites) or 1
    return [replace(site, error=site.error / total) for site in sites]


def worth_converting(convs: Collection[ir.Node], cost: CostModel) -> list[ir.Node]:
    """Without the lone layers whose conversion takes longer than INT8 saves."""
    wasteful = {
        conv
        for conv in placement.lone(dict.fromkeys(convs))
        if cost.int8_saving(conv) < cost.conversion(operands(conv)[0])
    }
    return [conv for conv in convs if conv not in wasteful]


def choose(sites: Sequence[Site], least_work: float, cost: CostModel) -> list[ir.Node]:
    """The convolutions that stay INT8, once the worst are taken out for as long as `least_work` remains."""
    chosen = worth_converting([conv for site in sites for conv in site.convs], cost)
    gain = (
        (lambda convs: work_of(convs)) if os.environ.get("BYMAC") else (lambda convs: sum(map(cost.int8_saving, convs)))
    )
    for site in sorted(sites, key=lambda site: -site.error / gain(site.convs)):
        if work_of(chosen) - work_of(set(site.convs).intersection(chosen)) >= least_work:
            rest = worth_converting([conv for conv in chosen if conv not in site.convs], cost)
            chosen = rest if work_of(rest) >= least_work else chosen
    return chosen
