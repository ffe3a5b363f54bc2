"""What every target states and does, whether its runtime is on this machine or on a device."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision, ResizeForm
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.plan import Plan
from deploykit.core.record import Tensors
from deploykit.core.signature import Signature
from deploykit.onnxkit.lowering import Dialect, lower
from deploykit.onnxkit.provenance import label
from deploykit.targets.costs import CostModel
from deploykit.targets.engines import SerializedEngine
from deploykit.targets.options import TritonBackend

# A runtime's own files, by their paths in the bundle.
ConvertedFiles = Mapping[str, bytes]


@dataclass(frozen=True, kw_only=True)
class Int8Support:
    """What a target's INT8 convolutions need. The defaults are TensorRT's."""

    # If set, activations run from 0 to 255 with a zero point, and weights and biases are stored as integers.
    # Otherwise activations are symmetric about 0, and weights are floats ahead of a Q.
    unsigned: bool = False
    largest_dense_weight: int = 127  # The largest integer weight of a convolution that sums over channels.
    has_float_outputs: bool = True  # If not, a convolution runs in INT8 only when Q/DQ follows it at once.
    # If set, a Q fuses into the convolution before it as `FusedConv` says, and any other change between INT8 and float
    # is a kernel of its own. The rewrites, the placement and the search then all work to avoid those.
    counts_reformats: bool = True
    fallback_copies: float = 0  # How often a tensor is copied between an INT8 layer and a float one.
    opset: int | None = None  # The opset of an INT8 graph, if that is not the target's own.
    # The shares of the multiply-adds to keep in INT8. Each is tried only if the one before it misses the budget.
    # They are set by judgement: the first leaves room for the few layers that cause most of the error.
    shares: tuple[float, ...] = (0.9, 0.8, 0.65, 0.45, 0.25)
    # This share of the layers is measured on more images. It is set by judgement, well above the share that can move.
    remeasured_share: float = 0.25
    # The search multiplies the gate's limits on agreement by this, when it tries a plan on the `train` images.
    search_margin: float = 1


class StoredModel(Protocol):
    """What a target may read from a bundle."""

    @property
    def folder(self) -> Path: ...

    def exported_model(self) -> ir.Model: ...

    def float_model(self) -> ir.Model: ...

    def plan(self) -> Plan: ...

    def converted(self) -> ConvertedFiles: ...


class Target(ABC):
    """A place where a model can run. Subclass `HostTarget` or `DeviceTarget`, and add it to `registry.TARGETS`.

    A subclass must set `name`, `dialect`, `precisions` and `cost`. All else has a default. One that offers INT8
    should also look at `int8`, whose default is symmetric INT8 as TensorRT wants it.
    """

    name: str  # What `--target` calls it.
    dialect: Dialect  # How its graphs state their float precision. A target without FP16 has `Dialect.PLAIN`.
    precisions: tuple[Precision, ...]  # The default comes first.
    cost: CostModel
    pruning_cost: CostModel | None = None  # What `--speedup` goes by, if `cost` would promise too much.
    opset: int = 17
    operators: frozenset[str] | None = None  # The operators that it runs. None stands for every standard one.
    knows_its_operators: bool = True  # If not, it shows what it lacks only when it converts a graph.
    resize_form: ResizeForm = ResizeForm.RESIZE  # The quickest on its runtime, for `--frame`.
    int8: Int8Support = Int8Support()
    triton_backend: TritonBackend = TritonBackend.ONNXRUNTIME  # What Triton serves its bundles with by default.

    # Constraints

    def require_precision(self, precision: Precision) -> None:
        if precision not in self.precisions:
            raise DeploykitError(
                f"The {self.name} target has no {precision}.",
                f"Choose {' or '.join(self.precisions)}, or another --target.",
            )

    def float_precision(self, precision: Precision) -> Precision:
        """Returns the precision of the layers that are not INT8, in an export of this precision."""
        has_fp16 = self.dialect is not Dialect.PLAIN
        return Precision.FP16 if has_fp16 and precision is not Precision.FP32 else Precision.FP32

    def require_signature(self, signature: Signature) -> None:  # noqa: B027
        """Refuses inputs or outputs that the target cannot take. This is asked before any work is done."""

    def why_unsupported(self, node: ir.Node) -> str | None:
        """Returns a name for what the target lacks to run this node, or None if it can run it."""
        is_missing = self.operators is not None and (node.domain or node.op_type not in self.operators)
        return node.op_type if is_missing else None

    def unsupported(self, graph: ir.Graph) -> list[str]:
        """Returns each thing in the graph that the target cannot run, with the module that it is in."""
        problems = [f"{what} in {label(node)}" for node in graph.all_nodes() if (what := self.why_unsupported(node))]
        return list(dict.fromkeys(problems))

    def require_graph(self, graph: ir.Graph) -> None:
        if problems := self.unsupported(graph):
            raise DeploykitError(
                f"The {self.name} target cannot run {listing(problems, 5)}.",
                "Replace that in the model's code, or choose another --target: `deploykit inspect` shows which can.",
            )

    def why_not_int8(self, conv: ir.Node) -> str | None:
        """Returns the reason why the target cannot run this convolution in INT8, or None if it can."""
        return None

    def accelerator_fallbacks(self, graph: ir.Graph) -> dict[str, list[str]]:
        """Returns the modules that a fixed-function accelerator such as the DLA would not take, by reason."""
        return {}

    # Conversion

    def lower(self, float_model: ir.Model, plan: Plan) -> ir.Model:
        """Returns the graph to export, with the plan written into it in the target's dialect."""
        int8_opset = self.int8.opset if plan.precision is Precision.INT8 else None
        return lower(float_model, plan, self.dialect, int8_opset or self.opset)

    def convert(self, model: ir.Model, signature: Signature | None) -> ConvertedFiles:
        """Returns the files that a bundle holds for this target, beside model.onnx.

        `signature` is None for a graph that will only be timed.
        """
        return {}

    # Audits of what the runtime will really do

    def qdq_violations(self, graph: ir.Graph) -> list[str]:
        """Returns each place where the graph breaks the target's rules for Q/DQ nodes."""
        return []

    def audit_int8(self, model: ir.Model, converted: ConvertedFiles, feeds: Tensors) -> list[Check]:
        """Checks, where that is possible without the device, that the planned layers really run in INT8."""
        return []

    def audit_fp16(self, model: ir.Model, converted: ConvertedFiles, inputs: Iterable[Tensors]) -> list[Check]:
        """Checks that the converted files keep in FP32 whatever would overflow FP16 on these inputs."""
        return []

    # Engines

    def can_build_here(self) -> bool:
        """Returns whether an export on this machine can go straight on to build the engine."""
        return False

    def engine_to_serve(self, folder: Path, alternative: str) -> SerializedEngine:
        """Returns a bundle's engine for Triton or DeepStream. `alternative` ends the remedy, if it is not built."""
        raise DeploykitError(
            f"{folder} was exported for {self.name}, and has no engine that this server reads.",
            "Export with --target jetpack6 or --target tensorrt.",
        )

    @abstractmethod
    def next_step(self, folder: Path, signature: Signature) -> str:
        """Returns the command that a user runs after the export."""


def quoted(path: Path) -> str:
    """Returns the path as one word of a shell command."""
    return shlex.quote(path.as_posix())
