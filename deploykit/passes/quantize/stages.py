"""The stages that plan each layer's precision. An FP32 export needs none of them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import onnx_ir as ir

from deploykit.core.checks import Check, requirement
from deploykit.core.choices import Precision
from deploykit.core.errors import counted
from deploykit.core.plan import Plan
from deploykit.data.batches import ImageSet
from deploykit.data.image_sets import Images
from deploykit.data.probes import probes
from deploykit.gate.candidates import exported_candidate
from deploykit.gate.comparison import TaskComparison
from deploykit.gate.policy import Policy
from deploykit.gate.samples import expected
from deploykit.gate.verdict import Judgement, could_pass
from deploykit.onnxkit.session import Session
from deploykit.passes.quantize.planning import RANGE_IMAGES, Int8Planner, plan_fp16, with_overflows_in_fp32
from deploykit.passes.stage import Change, Stage, State
from deploykit.targets import runtimes

_LOSES_TOO_MUCH_TOGETHER = "Pruning and INT8 together lose too much. Lower --speedup, or use a higher --precision."


class PlanningStage(Stage):
    """Offers the gate its plans one at a time, each safer than the last."""

    @abstractmethod
    def proposals(self, state: State) -> Iterator[State]:
        """Yields the state with each plan in turn. The next is asked for only if the gate refuses the last."""

    def run(self, state: State) -> State:
        self._proposals = self.proposals(state)
        self._proposal = next(self._proposals)
        self._has_measured_more_ranges = False
        return self._proposal

    def retry(self, state: State, refusal: Judgement) -> State | None:
        if not self._has_measured_more_ranges:
            self._has_measured_more_ranges = True
            if plan := self._with_ranges_of_more_images(refusal):
                return replace(self._proposal, plan=plan)
        if (proposal := next(self._proposals, None)) is not None:
            self._proposal = proposal
            self._has_measured_more_ranges = False
        return proposal

    def _with_ranges_of_more_images(self, refusal: Judgement) -> Plan | None:
        """Returns the plan with more layers in FP32, or None if that would not help.

        The plan's ranges were measured on a few images, and the images that judge it may give larger values.
        """
        job, plan = self.job, self._proposal.plan
        if job.images is None or plan.float_precision is not Precision.FP16:
            return None
        if plan.precision is Precision.INT8 and not refusal.exported.overflowed:
            return None  # INT8's rounding is far more likely to be at fault, and the next plan has less of that.
        batches = job.progress.track(job.images.judge, "Measuring more ranges", len(job.images.judge))
        return with_overflows_in_fp32(plan, self._proposal.float_model, job.task, batches)

    def _fp16_plan(self, state: State) -> Plan:
        job = self.job
        images = job.images.calibrate.first(RANGE_IMAGES) if job.images else ()
        return plan_fp16(state.float_model, job.task, chain(probes(job.task.signature, job.seed), images))


class PlanFp16(PlanningStage):
    """Puts every layer in FP16, except those whose values FP16 cannot hold."""

    name = "plan FP16"
    may_change = Change.ROUNDING

    def is_needed(self) -> bool:
        return self.job.policy.precision is Precision.FP16

    def proposals(self, state: State) -> Iterator[State]:
        # Beside pruning, FP16 loses next to nothing.
        remedy = state.remedy if state.pruning else "FP16 does not suit this model. Use --precision fp32."
        yield replace(state, plan=self._fp16_plan(state), remedy=remedy)


class KeepQuantization(PlanningStage):
    """Leaves a file's own Q/DQ nodes as they are, and plans only the float layers between them."""

    name = "keep quantization"
    may_change = Change.ROUNDING

    def proposals(self, state: State) -> Iterator[State]:
        has_fp16 = self.job.target.float_precision(Precision.INT8) is Precision.FP16
        plan = self._fp16_plan(state) if has_fp16 else Plan.all_in(Precision.FP32)
        note = "The file is quantized already. Its Q/DQ is kept, so nothing is rewritten or calibrated."
        yield replace(
            state,
            plan=plan.model_copy(update={"precision": Precision.INT8}),
            notes=(*state.notes, note),
            remedy="Give the model from before it was quantized.",
        )


class Quantize(PlanningStage):
    """Calibrates, chooses the INT8 layers, and tries each plan on `train` images before the gate sees it."""

    name = "quantize"
    may_change = Change.WITHIN_BUDGET

    def is_needed(self) -> bool:
        return self.job.policy.precision is Precision.INT8

    def proposals(self, state: State) -> Iterator[State]:
        job, images = self.job, self.job.images
        assert images is not None, "the command refuses INT8 without images"
        notes = (*state.notes, *self._notes(state, images))
        remedy = _LOSES_TOO_MUCH_TOGETHER if state.pruning else self._remedy()
        state = replace(state, notes=notes, calibrated_on=images.calibration_fingerprints, remedy=remedy)
        planner = Int8Planner(
            state.float_model, state.rewrites.blocks, job.task, job.target, job.quantization, job.progress
        )
        ruled_out = None
        for plan in planner.plans(images.calibrate, images.search):
            if self._could_pass(state.float_model, plan, images.search):
                ruled_out = None
                yield replace(state, plan=plan)
            else:
                ruled_out = plan
        if ruled_out is not None:  # Even the safest plan has failed. It is judged all the same, for the report.
            yield replace(state, plan=ruled_out, checks=(*state.checks, self._missed_budget()))

    def _could_pass(self, float_model: ir.Model, plan: Plan, images: ImageSet) -> bool:
        job, target = self.job, self.job.target
        model = target.lower(float_model, plan)
        runtime = runtimes.for_gate(target, model, target.convert(model, None))
        candidate = exported_candidate("trial", "a trial", model, "", runtime)
        policy = Policy(
            Precision.INT8,
            job.policy.max_drop,
            has_own_metric=job.policy.has_own_metric,
            margin=target.int8.search_margin,
        )
        batches = job.progress.track(images, "Trying the plan", len(images))
        cases = expected(Session(float_model, pooled=True), batches)
        return could_pass(TaskComparison(candidate, job.task, policy, cases))

    def _notes(self, state: State, images: Images) -> Iterator[str]:
        if self.job.quantization.fp16_pconv and not state.rewrites.blocks:
            yield "The model has no PConv, so --fp16-pconv is plain INT8."
        if not self.job.task.metrics and not self.job.policy.has_own_metric:
            yield "Nothing scores this model, so only its numbers are compared. --metric would hold it to a budget."
        calibrating = f"{counted(len(images.calibrate.files), 'image')} from {images.calibrate.dataset.location}"
        yield f"Calibrated on {calibrating}, and judged on {counted(len(images.judge.files), 'other')}."

    def _remedy(self) -> str:
        config = self.job.quantization
        if config.share is not None:
            return "That much INT8 loses too much. Lower --int8-share, or drop it to let the budget decide."
        without = ", without --fp16-pconv and --int8-head" if config.fp16_pconv or config.head_only else ""
        remedy = f"INT8 does not suit this model. Use --precision {self.job.target.precisions[0]}{without}."
        if self.job.policy.has_own_metric:
            return f"Check that --data is prepared just as your metric's inputs are. If it is, {remedy}"
        return remedy

    def _missed_budget(self) -> Check:
        asked = self.job.quantization.share
        shares = self.job.target.int8.shares if asked is None else (asked,)
        return requirement(
            "search.budget",
            "the search",
            "some plan is within the limits on the search images",
            problem=f"no plan is within the limits, down to {shares[-1]:.0%} of the work in INT8",
            remedy=self._remedy(),
            compared=len(shares),
        )
