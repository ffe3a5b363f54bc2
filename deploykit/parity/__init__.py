"""Nothing is trusted: every graph is compared with the reference, and the comparisons make one verdict."""

from collections.abc import Sequence

from deploykit.core.options import Precision, TaskName
from deploykit.core.results import Accuracy, Check, Parity, Verdict
from deploykit.onnxkit.session import RUNTIME
from deploykit.parity.comparison import Comparison


def verdict_on(final: Comparison, other_checks: Sequence[Check] = ()) -> Parity:
    checks = (*other_checks, *final.checks())
    if not all(check.passed for check in checks):
        verdict = Verdict.FAILED
    elif not final.agreement and not (final.images and final.task.signature.task is TaskName.TENSORS):
        verdict = Verdict.NUMERIC_ONLY
    else:
        verdict = Verdict.VERIFIED if final.precision is Precision.FP32 else Verdict.SIMULATED
    return Parity(
        verdict=verdict,
        runtime=RUNTIME,
        images=final.images,
        checks=checks,
        agreement={measure.name: measure.value for measure in final.agreement if not measure.minor},
        accuracy=final.accuracy,
    )


def against_recorded(accuracy: Accuracy, recorded: float) -> Check:
    """A wrongly rebuilt model agrees with its own export. Only the score from training can expose it."""
    return Check(
        subject="the loaded model",
        name=f"points of {accuracy.metric} below the {recorded:.1f} that the checkpoint records",
        value=recorded - accuracy.reference,
        limit=max(recorded / 5, 2),  # Protocols differ by up to a tenth.
        remedy="The classes or the preprocessing differ from training. Point --code at the code that trained it.",
    )
