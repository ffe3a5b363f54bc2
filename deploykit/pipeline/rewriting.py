"""The rewrite stage, as `export` and `inspect` share it."""

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from deploykit.core.options import PConvForm
from deploykit.core.parallel import CORES
from deploykit.core.progress import Progress
from deploykit.core.results import Rewrites
from deploykit.core.target import TargetSpec
from deploykit.data.probes import one_of_each_shape
from deploykit.graph import legalised, optimise
from deploykit.onnxkit.shapes import annotate_shapes
from deploykit.pipeline.subject import Subject
from deploykit.tuning import Stopwatch


def rewrite(
    subject: Subject, target: TargetSpec, form: PConvForm, progress: Progress, stopwatch: Stopwatch | None = None
) -> tuple[ir.Model, Rewrites]:
    raw, feeds = subject.source.raw, one_of_each_shape(subject.signature)
    with progress.stage("Rewriting the graph"), threadpool_limits(CORES, "blas"):  # Nothing else runs meanwhile.
        annotate_shapes(raw, feeds[0])
        if subject.quantised:
            return legalised(raw, feeds[0], target), Rewrites(applied={}, declined=(), blocks=())
        model, rewrites = optimise(raw, feeds, target, form)
    if stopwatch is None:
        return model, rewrites
    with progress.stage("Timing the forms"):
        tuned = optimise(raw, feeds, target, form, stopwatch)
        # A fragment is timed without its surroundings, so the whole graph has the last word.
        if (stopwatch("the whole tuned graph", model, tuned[0]) or 0) > 0:
            model, rewrites = tuned
    return model, rewrites.model_copy(update={"timings": tuple(stopwatch.timings)})
