"""The graphs and engines that a gate can judge."""

from dataclasses import dataclass

import onnx_ir as ir

from deploykit.core.options import Precision
from deploykit.core.results import Check, Place, Verdict
from deploykit.core.target import Runtime
from deploykit.gate.checks import Reading
from deploykit.onnxkit.session import OrtRuntime, Session
from deploykit.onnxkit.simulation import precision_of, simulate

_NOTHING_COMPARED = "Give --data images that show the model's objects, or lower --conf."


@dataclass(frozen=True)
class Candidate:
    stage: str  # It starts the id of each check.
    subject: str
    remedy: str
    runtime: Runtime
    graph: ir.Model  # As plain arithmetic, which shows the inner tensors.
    simulated: bool = False

    @property
    def verdict(self) -> Verdict:
        """What a pass may claim, if decoded results agree too."""
        return Verdict.SIMULATED if self.simulated else self.runtime.verdict

    @property
    def place(self) -> Place:
        return {Verdict.SIMULATED: Place.SIMULATION, Verdict.ON_DEVICE: Place.DEVICE}.get(self.verdict, Place.RUNTIME)

    @property
    def runs_the_graph(self) -> bool:
        """Whether the graph's inner tensors are what really ran. Other runtimes do not show theirs."""
        return isinstance(self.runtime, OrtRuntime)

    def check(self, reading: Reading) -> Check:
        return reading.about(self.stage, self.subject, self.remedy if reading.compared else _NOTHING_COMPARED)


def exact(stage: str, subject: str, model: ir.Model, remedy: str) -> Candidate:
    """Returns a candidate for an FP32 graph."""
    return Candidate(stage, subject, remedy, Session(model, pooled=True), model)


def delivered(stage: str, subject: str, model: ir.Model, remedy: str, runtime: Runtime | None = None) -> Candidate:
    """Returns a candidate for a finished model. `runtime` runs the real thing, and without one it is simulated."""
    graph = simulate(model)
    simulated = runtime is None and precision_of(model) is not Precision.FP32
    return Candidate(stage, subject, remedy, runtime or Session(graph, pooled=True), graph, simulated)
