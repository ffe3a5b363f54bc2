"""What pruning reports."""

from deploykit.core.choices import Precision
from deploykit.core.record import Record


class PrunedModule(Record):
    """What one PyTorch module had and has. The channels are those that its layers write."""

    name: str
    layers_before: int
    layers_after: int
    channels_before: int
    channels_after: int
    multiply_adds_before: int
    multiply_adds_after: int


class PruningRound(Record):
    """How far one round has pruned, and the task's output loss on `train` images after its refit."""

    speedup: float
    error: float


class PruningTiming(Record):
    """The milliseconds that the exact and the pruned graph take on the target's own runtime, on one thread."""

    precision: Precision
    before: float
    after: float


class Pruning(Record):
    """What `--speedup` did."""

    speedup: float  # This is what was asked for.
    effort: float
    estimated_speedup: float  # This is what the target's cost model gives.
    timing: PruningTiming | None  # It is None if the target does not run here.
    modules: tuple[PrunedModule, ...]
    rounds: tuple[PruningRound, ...]
    images: int
    steps: int
    steps_reused: int
    device: str  # Where the distillation ran: "CPU" or "GPU".
    distillation_helped: bool
    advice: str = ""  # If the gate has refused the model, this says what would probably pass.
