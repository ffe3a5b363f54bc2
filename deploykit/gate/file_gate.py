"""Judges a bare ONNX file from any exporter, which has no manifest to say what it should be held to."""

from collections.abc import Iterable
from itertools import chain

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.progress import Progress
from deploykit.data.batches import ImageSet
from deploykit.gate import descriptions, exact
from deploykit.gate.accuracy import OwnMetricJudge
from deploykit.gate.candidates import exported_candidate
from deploykit.gate.comparison import TaskComparison
from deploykit.gate.options import ParityOptions
from deploykit.gate.own_metric import OwnMetric
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Reference, SampleChooser, made_up, on_images
from deploykit.gate.verdict import Judgement
from deploykit.onnxkit.simulation import precision_of
from deploykit.tasks.base import Task

_REMEDIES = {
    Precision.FP32: "The graph computes something other than the model. Export it again, from this checkpoint.",
    Precision.FP16: "Export it again from this checkpoint, with `deploykit export` or in FP32.",
    Precision.INT8: "Export it again from this checkpoint, with `deploykit export` or in a higher precision.",
}


def judge_file(
    name: str,
    model: ir.Model,
    reference: Reference,
    task: Task,
    images: ImageSet | None,
    options: ParityOptions,
    metric: OwnMetric | None,
    description_checks: Iterable[Check],
    progress: Progress,
) -> Judgement:
    """Compares the file's `model` with the reference, on probes and on any images. Messages call the file `name`."""
    found = precision_of(model)
    has_labels = images is not None and images.labelled
    policy = Policy.for_bare_file(found, options, reference.recorded, has_labels=has_labels)
    candidate = exported_candidate("model", name, model, _REMEDIES[policy.precision])
    chooser = SampleChooser(task)
    made_up_cases = made_up(reference.run, task.signature, options.seed)
    image_cases = on_images(reference.run, images, progress)
    judge = OwnMetricJudge(metric, reference.run, task, policy) if metric else None
    comparison = TaskComparison(candidate, task, policy, chooser.watching(chain(made_up_cases, image_cases)), judge)

    remedy = _precision_remedy(found, options, has_images=images is not None)
    requirements = [
        descriptions.expected_precision(name, found, policy.precision, remedy),
        *descriptions.no_frozen_branch(reference.frozen_branches, model),
        *description_checks,
    ]
    # The limits of a lower precision would hide a small difference, so the traced graph then stands in for the file.
    exact_model = model if found is Precision.FP32 else reference.traced_model
    other_sizes = exact.at_other_sizes(exact_model, reference.run, task, options.seed)
    return Judgement(
        comparison, reference.traced_model, chooser.samples, earlier=other_sizes, requirements=requirements
    )


def _precision_remedy(found: Precision, options: ParityOptions, *, has_images: bool) -> str:
    if options.precision:
        return f"Export it in {options.precision.name}, or expect --precision {found}."
    remedy = f"Give --metric, or --data with labels. Or say with --precision {found} that this precision is expected"
    if found is Precision.INT8 and not has_images:
        return f"{remedy} and give --data any images."
    return f"{remedy}."
