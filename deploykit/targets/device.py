"""The kind of target whose engine is built on the device that runs it. Elsewhere, the gate simulates it."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from deploykit.core.errors import DeploykitError, counted
from deploykit.core.options import given_in
from deploykit.core.plan import Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.core.runtime import Runtime
from deploykit.core.signature import Signature, TensorSpec
from deploykit.onnxkit.lowering import Dialect, lower
from deploykit.targets.base import StoredModel, Target, quoted
from deploykit.targets.engines import EngineOrigin, SerializedEngine, marked, recorded_origin, require_same_origin
from deploykit.targets.options import EngineOptions
from deploykit.targets.results import EngineAudit

# The oldest opset that every weakly typed TensorRT reads, and the first in which Q/DQ nodes take FP16.
OPSETS = {Dialect.WEAK: 17, Dialect.STRONG: 19}
BUILD_LOG = "build.log"


class CannotRunError(DeploykitError):
    """The engine may be sound, but deploykit cannot run it here. `build` then reports it as built and not run."""


@dataclass(frozen=True)
class BuildJob:
    """One graph to build an engine from."""

    model: ir.Model
    inputs: Sequence[TensorSpec]
    stride: int = 1  # A dynamic height or width must be a multiple of this.
    options: EngineOptions = field(default_factory=EngineOptions)
    progress: Progress = SILENT
    write_log: Callable[[str], object] = lambda _: None  # It takes the builder's own output, which the bundle keeps.
    note: Callable[[str], None] = lambda _: None  # It takes a sentence for the user.


class DeviceTarget(Target):
    """A target that builds an engine on its device. A subclass writes the four abstract methods."""

    absent_device_note = (
        "The device is not here, so ONNX Runtime simulates it on the CPU. Its speed is not the device's."
    )
    engine_file = "model.engine"  # The name of the accepted engine in a bundle.

    @abstractmethod
    def has_device(self) -> bool:
        """Returns whether this machine has the hardware that runs the target's engines."""

    @abstractmethod
    def origin_here(self, options: EngineOptions) -> EngineOrigin:
        """Returns the builder and the device of an engine that is built here. It raises if there is no builder."""

    @abstractmethod
    def build(self, job: BuildJob) -> bytes:
        """Returns the serialized engine. For a weakly typed graph, it must honour `simulation.pins_of(job.model)`."""

    @abstractmethod
    def load(self, engine: SerializedEngine) -> Runtime:
        """Loads an engine onto the device. Its inputs and outputs must have the names that they had in the graph."""

    def can_build_here(self) -> bool:
        return self.has_device()

    def next_step(self, folder: Path, signature: Signature) -> str:
        return f"on the device: deploykit build {quoted(folder)}"

    # Building

    def require_buildable(self, signature: Signature, options: EngineOptions, *, must_run: bool) -> None:
        """Refuses what it can before the build, which takes minutes. `must_run` says that a dataset is to be scored.

        By default, it refuses every option in `EngineOptions`, since a target must say which of them it honours.
        """
        if given := given_in(options, EngineOptions):
            flag = given[0].flag
            raise DeploykitError(f"The {self.name} target has no use for {flag}.", f"Drop {flag}.")

    def builder_dialects(self, options: EngineOptions) -> Collection[Dialect]:
        """Returns the dialects that the builder on this machine reads."""
        return [self.dialect]

    def lower_to(self, dialects: Collection[Dialect], float_model: ir.Model, plan: Plan) -> ir.Model:
        """Lowers a graph to the target's own dialect if that is among `dialects`, and otherwise to the first."""
        if self.dialect in dialects:
            return self.lower(float_model, plan)
        dialect = next(iter(dialects))
        return lower(float_model, plan, dialect, OPSETS[dialect])

    def model_in(self, dialects: Collection[Dialect], stored: StoredModel) -> ir.Model:
        """Returns a bundle's model.onnx, or the same lowered again if it is in none of these dialects."""
        if self.dialect in dialects:
            return stored.exported_model()
        return self.lower_to(dialects, stored.float_model(), stored.plan())

    def file_to_build(self, options: EngineOptions) -> str:
        """Returns `engine_file`, unless these options build for another device than this one."""
        return self.engine_file

    def engine_patterns(self) -> list[str]:
        """Returns the patterns of all the files that `build` may write, which a new export removes."""
        return [self.engine_file, marked(self.engine_file, "failed"), marked(self.engine_file, "unverified"), BUILD_LOG]

    def describe_device(self, origin: EngineOrigin) -> str:
        return origin.device or ""

    def write_other_forms(
        self, folder: Path, content: bytes, origin: EngineOrigin, signature: Signature, options: EngineOptions
    ) -> None:
        """Writes an accepted engine again in any other form that the options ask for."""

    # Reading

    def unwrap(self, path: Path, content: bytes) -> bytes:
        """Returns the bare engine within a file's content, or raises if there is none."""
        return content

    def read_engine(self, path: Path) -> SerializedEngine:
        if not path.is_file():
            raise DeploykitError(f"There is no engine at {path}.", "Run `deploykit build` on the bundle.")
        content = self.unwrap(path, path.read_bytes())
        return SerializedEngine(content, recorded_origin(path, content))

    def read_engine_to_run(self, path: Path) -> SerializedEngine:
        """Reads an engine, and refuses it if its record says that it was built elsewhere."""
        here = self.origin_here(EngineOptions())
        engine = self.read_engine(path)
        if engine.origin:
            require_same_origin(path, engine.origin, here)
        return engine

    def audit_engine(self, stored: StoredModel, engine: SerializedEngine) -> EngineAudit:
        """Holds the engine's layers to the precisions that the plan pins. By default, it confirms none of them."""
        pinned = tuple(name for name, layer in stored.plan().layers.items() if layer.pinned)
        note = f"The {self.name} target cannot confirm the precision of {counted(len(pinned), 'pinned node')}."
        return EngineAudit(layers=(), checks=(), unconfirmed=pinned, notes=(note,) if pinned else ())
