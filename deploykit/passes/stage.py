"""What a stage is, and the state that the stages of an export hand on to each other."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import PConvForm, Precision
from deploykit.core.plan import Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.data.image_sets import Images
from deploykit.gate.policy import Policy
from deploykit.gate.verdict import Judgement
from deploykit.passes.prune.results import Pruning
from deploykit.passes.quantize.config import QuantizationConfig
from deploykit.passes.rewrite.results import Rewrites
from deploykit.targets.base import ConvertedFiles, Target
from deploykit.targets.costs import CostModel
from deploykit.tasks.base import Task


class Change(Enum):
    """How far a stage may change the model's outputs."""

    NONE = "not at all"
    ROUNDING = "by rounding"
    WITHIN_BUDGET = "within the accuracy budget"


@dataclass(frozen=True, kw_only=True)
class Job:
    """What an export has been asked for. No stage changes it."""

    task: Task
    target: Target
    policy: Policy  # It holds the precision and the accuracy budget.
    images: Images | None = None
    seed: int = 0
    pconv_form: PConvForm = PConvForm.AUTO
    tune: bool = False
    quantization: QuantizationConfig = field(default_factory=QuantizationConfig)
    speedup: float | None = None  # If it is None, nothing is pruned.
    effort: float = 1
    progress: Progress = SILENT

    @property
    def cost(self) -> CostModel:
        """The target's cost model, for the precisions that this export will have."""
        cost = self.target.cost
        if self.policy.precision is Precision.INT8 and self.target.int8.counts_reformats:
            cost = cost.with_reformats()
        return cost.with_fp16_pconv() if self.quantization.fp16_pconv else cost

    @property
    def pruning_cost(self) -> CostModel:
        return self.target.pruning_cost or self.cost


@dataclass(frozen=True, kw_only=True)
class State:
    """What the stages have made so far. A stage returns a changed copy, and never edits a graph that it was given."""

    float_model: ir.Model  # It starts as the traced graph, and ends as float.onnx.
    rewrites: Rewrites = field(default_factory=Rewrites)
    pruning: Pruning | None = None
    unpruned_model: ir.Model | None = None  # The float graph as it was before any pruning.
    plan: Plan = field(default_factory=lambda: Plan.all_in(Precision.FP32))
    lowered: ir.Model | None = None
    converted: ConvertedFiles = field(default_factory=dict)
    checks: tuple[Check, ...] = ()  # The gate adds these to its own.
    notes: tuple[str, ...] = ()
    calibrated_on: tuple[str, ...] = ()  # The fingerprints of the images that the model has been fitted to.
    # What to tell the user if the gate refuses the model. A stage that changes the outputs sets its own.
    remedy: str = "The runtime computes something else than the graph. Try another --target."

    @property
    def exported_model(self) -> ir.Model:
        """The graph that becomes model.onnx. Only the stages after `Lower` may ask for it."""
        assert self.lowered is not None, "the graph has not been lowered yet"
        return self.lowered


class Stage(ABC):
    """One step of an export. Subclass this, and add the subclass to a list in `stages.py`.

    Each export makes its own instance, so a stage may remember from `run` what it needs in `retry`.
    """

    name: ClassVar[str]  # What the log and a crash call it.
    may_change: ClassVar[Change]  # If that is `NONE`, the gate holds the stage's float graph to the limits of FP32.

    def __init__(self, job: Job) -> None:
        self.job = job

    def is_needed(self) -> bool:
        """Returns whether this export needs the stage at all."""
        return True

    @abstractmethod
    def run(self, state: State) -> State:
        """Returns the state after this stage."""

    def retry(self, state: State, refusal: Judgement) -> State | None:
        """Returns a safer outcome for the same `state`, after the gate has refused the last, or None if it has none."""
        return None
