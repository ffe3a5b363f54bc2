"""Makes the precision plan of an FP16 or an INT8 export.

An FP16 plan takes one step: `fp32_layers.py` finds the nodes that FP16 would ruin, and they are kept in FP32.

An INT8 plan is post-training quantization, in these steps:

1. Rule out the convolutions that an option or the target keeps in float (`eligibility.py`).
2. Even out the ranges of the channels that share a scale, by cross-layer equalization (`equalization.py`).
3. Rule out the convolutions that those ranges show to be unfit: the ones that must be kept in FP32 (`fp32_layers.py`)
   and, with `--fp16-pconv`, the ones that read a PConv's two unlike ranges (`pconv_joins.py`). The convolutions that
   remain are quantizable.
4. Calibrate (`calibration.py`): collect a histogram of each tensor, choose its scale (`scales.py`), and round each
   one's weights with GPTQ and bias correction (`rounding.py`).
5. Measure the output error that each one causes when it alone is INT8 (`search.measure_sensitivity`).
6. Start with them in INT8. Move those with the most error for the time or the work that they save back to float, for as
   long as the target's share of the multiply-adds stays in INT8 (`search.LayerChooser`). For TensorRT, that time
   includes the reformats that a move adds (`fusion_search.py`), and the first plan makes only moves that pay.
7. Write a plan for the chosen layers with each of a few calibration settings (`plan_writing.py`), and keep the plan
   with the least output error (`search.best_plan`).

The `Quantize` stage then tries the plan against the accuracy budget. If it fails, steps 6 and 7 are repeated with the
target's next, smaller share, unless the user has asked for a share.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import onnx_ir as ir

from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.pconv import PConvBlock
from deploykit.core.plan import LayerPlan, Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.data.batches import Batch, ImageSet
from deploykit.data.probes import blank_frames
from deploykit.onnxkit import files
from deploykit.onnxkit.lowering import apply_plan
from deploykit.onnxkit.nodes import name_of
from deploykit.passes.quantize import eligibility, pconv_joins, placement, search, statistics
from deploykit.passes.quantize.calibration import calibrate
from deploykit.passes.quantize.config import QuantizationConfig
from deploykit.passes.quantize.equalization import Equalized, equalize
from deploykit.passes.quantize.fp32_layers import fp32_layers
from deploykit.passes.quantize.fusion import Fusions
from deploykit.passes.quantize.fusion_search import FusionChooser
from deploykit.targets.base import Target
from deploykit.tasks.base import Task

# The images on which ranges are measured for FP16. It is set by judgement: a few do, since `fp32_layers`
# leaves headroom, and a plan that the gate refuses is measured again on more.
RANGE_IMAGES = 16

# See `_least_int8_work`. It is set by judgement: a larger value keeps more in INT8, and leaves the search less room.
_EXTRA_SHARE_OF_ELIGIBLE_WORK = 0.07


def plan_fp16(model: ir.Model, task: Task, batches: Iterable[Batch]) -> Plan:
    """Keeps in FP32 whatever leaves the range of FP16 on these batches, or on a black or a white frame."""
    decodes_boxes = task.signature.part("boxes") is not None
    peaks = statistics.peaks(model, chain(batches, blank_frames(task.signature)))
    return Plan.all_in(Precision.FP16).with_layers(fp32_layers(model.graph, peaks, decodes_boxes=decodes_boxes))


def with_overflows_in_fp32(plan: Plan, model: ir.Model, task: Task, batches: Iterable[Batch]) -> Plan | None:
    """Returns the plan with the layers that overflow FP16 on these batches in FP32, or None if there are none."""
    planned_model = files.inferred(apply_plan(model, plan))
    needing_fp32 = plan_fp16(planned_model, task, batches).layers
    float_nodes = set(map(name_of, model.graph))  # Applying the plan adds nodes, which a plan cannot name.
    added = {
        name: layer
        for name, layer in needing_fp32.items()
        if name in float_nodes and plan.layer(name).precision is Precision.FP16
    }
    return plan.with_layers(added) if added else None


@dataclass(frozen=True)
class Int8Planner:
    """Takes a float model through the steps that this module's docstring lists."""

    model: ir.Model
    pconv_blocks: Sequence[PConvBlock]
    task: Task
    target: Target
    config: QuantizationConfig
    progress: Progress = SILENT

    @property
    def _float_precision(self) -> Precision:
        return self.target.float_precision(Precision.INT8)

    def plans(self, calibration_images: ImageSet, search_images: ImageSet) -> Iterator[Plan]:
        """Yields a plan for each of the target's shares, each with less INT8 than the one before."""
        support = self.target.int8

        # Steps 1 to 3 find the quantizable layers.
        ineligible = eligibility.ineligible_layers(self.model.graph, self.config, self.target)
        eligible = self._convolutions_except(ineligible)
        equalized = self._equalize(eligible, calibration_images)
        ruled_out = ineligible | self._unfit_layers(eligible, equalized, calibration_images)
        quantizable = self._convolutions_except(ruled_out)

        # Steps 4 and 5 measure them, once for all the plans.
        fusions = Fusions(self.model.graph, quantizable) if support.counts_reformats else None
        adds = fusions.adds if fusions else []
        calibration = calibrate(self.model, quantizable, adds, equalized, support, calibration_images, self.progress)
        groups = search.measure_sensitivity(calibration, self.task, search_images, self.progress)

        # Steps 6 and 7 choose among them.
        last_chosen = None
        for chosen in self._choices(groups, fusions, ineligible):
            if chosen == last_chosen:
                continue
            last_chosen = chosen
            with self.progress.working("Choosing scales"):
                plan = search.best_plan(calibration, chosen, self.task, search_images)
            plan = plan.with_layers(self._explain_choice(groups, set(chosen)) | ruled_out)
            yield plan.model_copy(update={"float_precision": self._float_precision})

    def _choices(
        self, groups: Sequence[search.LayerGroup], fusions: Fusions | None, ineligible: Collection[str]
    ) -> Iterator[list[ir.Node]]:
        """Yields the INT8 layers of each plan. A share that the user has asked for has no fallback."""
        support, cost, share = self.target.int8, self.target.cost, self.config.share
        floors = [self._least_int8_work(each, ineligible) for each in support.shares]
        if share is not None:
            floors = [share * search.work_of([layer for group in groups for layer in group.layers])]
        if fusions is None:
            on_cpu = search.LayerChooser(groups, cost, support.fallback_copies)
            yield from (on_cpu.choose(floor, is_strict=share is not None) for floor in floors)
            return
        chooser = FusionChooser(groups, fusions, cost, latency=cost(list(self.model.graph)))
        if share is None:
            yield chooser.choose(floors[0], only_if_it_pays=True)
        yield from map(chooser.choose, floors)

    def _convolutions_except(self, names: Collection[str]) -> list[ir.Node]:
        convs = [conv for conv in eligibility.convolutions(self.model.graph) if conv.name not in names]
        if not convs:
            raise DeploykitError(
                "No convolution is left to run in INT8: the model has none, or each must stay in float.",
                "Use another --precision, or keep fewer layers in float.",
            )
        return convs

    def _equalize(self, convs: Sequence[ir.Node], images: ImageSet) -> Equalized:
        inputs = placement.inputs_of(convs)
        batches = self.progress.track(images, "Measuring ranges", len(images))
        channel_peaks = statistics.channel_peaks(self.model, map(name_of, inputs), batches)
        return equalize(self.model, placement.groups_sharing_a_scale(inputs), channel_peaks)

    def _unfit_layers(self, convs: Sequence[ir.Node], equalized: Equalized, images: ImageSet) -> dict[str, LayerPlan]:
        """Returns the layers that their ranges keep out of INT8 even after equalization, each with the reason."""
        layers = {}
        if self.config.fp16_pconv:
            masks = pconv_joins.convolved_channels(self.model.graph, self.pconv_blocks)
            reason = "reads a PConv's two unlike ranges, with --fp16-pconv"
            for conv in pconv_joins.readers_of_uneven_joins(convs, masks, equalized.channel_peaks):
                layers[name_of(conv)] = LayerPlan(precision=self._float_precision, reason=reason)
        if self._float_precision is Precision.FP16:
            layers |= plan_fp16(equalized.model, self.task, images.first(RANGE_IMAGES)).layers
        return layers

    def _least_int8_work(self, share: float, ineligible: Collection[str]) -> float:
        """Returns the multiply-adds that must stay in INT8, which is normally `share` of all the convolutions' work.

        Ineligible layers use up the part that may be float, and could leave the search no room to move even the most
        harmful layer. So there is a second floor, which counts only the eligible work, and the lower one applies. With
        a share of 90%, the second is 97% of the eligible work, so the search can always move 3% of that to float.
        """
        convs = [node for node in self.model.graph if node.op_type == "Conv"]
        all_work = search.work_of(convs)
        eligible_work = search.work_of([conv for conv in convs if conv.name not in ineligible])
        usual_floor = share * all_work
        floor_that_leaves_room = (share + _EXTRA_SHARE_OF_ELIGIBLE_WORK) * eligible_work
        return min(usual_floor, floor_that_leaves_room)

    def _explain_choice(self, groups: Iterable[search.LayerGroup], chosen: Collection[ir.Node]) -> dict[str, LayerPlan]:
        """Returns each quantizable layer's precision and measured error, with the reason if it stays in float."""
        reason = "too much error, or too many conversions, for the time saved"
        layers = {}
        for group in groups:
            for node in group.layers:
                if node in chosen:
                    layer = LayerPlan(precision=Precision.INT8, error=group.error_per_layer)
                else:
                    layer = LayerPlan(precision=self._float_precision, reason=reason, error=group.error_per_layer)
                layers[name_of(node)] = layer
        return layers
