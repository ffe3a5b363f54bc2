"""The order in which a plan is made."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.options import ExportOptions, Precision
from deploykit.core.plan import LayerPlan, Plan
from deploykit.core.progress import Progress
from deploykit.core.results import Block
from deploykit.core.target import Dialect, TargetSpec
from deploykit.data.batches import Batch, ImageSet
from deploykit.data.probes import blank_frames
from deploykit.onnxkit import files
from deploykit.onnxkit.nodes import name_of
from deploykit.precision import eligibility, joins, placement, search, statistics
from deploykit.precision.calibration import Calibration
from deploykit.precision.eligibility import in_fp16
from deploykit.precision.equalisation import equalise
from deploykit.precision.lowering import apply
from deploykit.precision.wide import fp32_layers
from deploykit.tasks.base import Task

RANGE_IMAGES = 16  # Enough to find what leaves FP16's range, given the headroom that is kept.
_SLACK = 0.07  # Layers that the user keeps in float use up the search's first tenth, but leave it 3% of the rest.


def plan_fp16(model: ir.Model, task: Task, batches: Iterable[Batch]) -> Plan:
    """Keeps in FP32 whatever leaves the range of FP16 on these batches, or on a black or a white frame."""
    decodes = task.signature.part("boxes") is not None
    peaks = statistics.peaks(model, chain(batches, blank_frames(task.signature)))
    return Plan(Precision.FP16, fp32_layers(model.graph, peaks, decodes=decodes))


def widened(plan: Plan, model: ir.Model, task: Task, batches: Iterable[Batch]) -> Plan | None:
    """Returns the plan with the layers that overflow FP16 on these batches in FP32, or None if there are none."""
    needed = plan_fp16(files.inferred(apply(model, plan)), task, batches).layers
    own = set(map(name_of, model.graph))
    added = {
        name: layer for name, layer in needed.items() if name in own and plan.layer(name).precision is Precision.FP16
    }
    return replace(plan, layers=plan.layers | added) if added else None


def without_fp16(plan: Plan, graph: ir.Graph) -> Plan:
    layers = {name_of(node): plan.layer(name_of(node)) for node in graph}
    wide = {"precision": Precision.FP32, "pinned": False}
    return replace(
        plan,
        layers={
            name: layer if layer.precision is Precision.INT8 else layer.model_copy(update=wide)
            for name, layer in layers.items()
        },
    )


@dataclass(frozen=True)
class Int8Planner:
    model: ir.Model
    blocks: Sequence[Block]
    task: Task
    target: TargetSpec
    options: ExportOptions
    progress: Progress

    def plans(self, calibrate: ImageSet, rank: ImageSet) -> Iterator[Plan]:
        """Yields a plan for each of the target's shares, each with less INT8 than the one before."""
        given_up = eligibility.excluded(self.model.graph, self.options, self.target)
        calibration, floats = self._calibrate(calibrate, given_up)
        sites = search.measure_sites(calibration, self.task, rank, self.progress)
        convs = [node for node in self.model.graph if node.op_type == "Conv"]
        work, eligible = search.work_of(convs), search.work_of([conv for conv in convs if conv.name not in given_up])
        chooser = search.Chooser(sites, self.target.cost, self.target.int8.island_passes)
        earlier = None
        for share in self.target.int8.shares:
            chosen = chooser.choose(min(share * work, (share + _SLACK) * eligible))
            if chosen == earlier:
                continue
            earlier = chosen
            with self.progress.stage("Choosing scales"):
                plan = search.best_plan(calibration, chosen, self.task, rank)
            plan = replace(plan, layers=plan.layers | _explained(sites, set(chosen)) | floats)
            yield without_fp16(plan, self.model.graph) if self.target.dialect is Dialect.PLAIN else plan

    def _calibrate(self, images: ImageSet, given_up: dict[str, LayerPlan]) -> tuple[Calibration, dict[str, LayerPlan]]:
        model, graph = self.model, self.model.graph
        floats = dict(given_up)
        convs = self._remaining(floats)
        tracked = self.progress.track(images, "Measuring ranges", len(images))
        peaks = statistics.channel_peaks(model, map(name_of, placement.inputs_of(convs)), tracked)
        equalised = equalise(model, placement.tied(placement.inputs_of(convs)), peaks)
        if self.options.fp16_pconv:
            for conv in joins.reading_uneven_joins(
                convs, joins.convolved_channels(graph, self.blocks), equalised.peaks
            ):
                floats[name_of(conv)] = in_fp16("reads a PConv's two unlike ranges, with --fp16-pconv")
        if self.target.dialect is not Dialect.PLAIN:
            floats |= plan_fp16(equalised.model, self.task, images.first(RANGE_IMAGES)).layers
        return Calibration(model, self._remaining(floats), equalised, self.target.int8, images, self.progress), floats

    def _remaining(self, floats: Collection[str]) -> list[ir.Node]:
        convs = [conv for conv in eligibility.convolutions(self.model.graph) if conv.name not in floats]
        if not convs:
            raise DeploykitError(
                "No convolution is left to run in INT8: the model has none, or each must stay in float.",
                "Use another --precision, or keep fewer layers in float.",
            )
        return convs


def _explained(sites: Iterable[search.Site], chosen: Collection[ir.Node]) -> dict[str, LayerPlan]:
    layers = {}
    for site in sites:
        for conv in site.convs:
            precision, reason = (
                (Precision.INT8, "")
                if conv in chosen
                else (Precision.FP16, "too much error, or too many conversions, for the time saved")
            )
            layers[name_of(conv)] = LayerPlan(precision=precision, reason=reason, error=site.error / len(site.convs))
    return layers
