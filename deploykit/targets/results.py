"""What a target reports about an engine, and about this machine."""

from typing import NamedTuple

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.record import Record
from deploykit.onnxkit.audit import Int8Fusion


class EngineLayer(Record):
    """One layer of a built engine, as the builder's inspector reports it."""

    name: str
    kind: str
    precision: Precision | None  # The precision of its first input, or None if the inspector does not show it.
    nodes: tuple[str, ...]  # The names of the ONNX nodes that were fused into it.
    output_precision: Precision | None = None

    @property
    def is_reformat(self) -> bool:
        return self.kind == "Reformat"


class EngineAudit(NamedTuple):
    """Whether an engine honours the precisions that the plan pins."""

    layers: tuple[EngineLayer, ...]
    checks: tuple[Check, ...]
    unconfirmed: tuple[str, ...]  # The pinned nodes whose precision cannot be seen. No check counts them.
    notes: tuple[str, ...]
    fusion: Int8Fusion | None = None


class HealthCheck(Record):
    """The state of one thing on this machine, and the fix if it needs one."""

    topic: str
    state: str
    fix: str = ""
    blocks: bool = False  # Whether the problem fails `doctor`. If not, it matters only to jobs that may never run here.
