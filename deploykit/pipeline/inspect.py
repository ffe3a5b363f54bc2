"""What an export would do to a model. Nothing is written."""

from deploykit.core.options import InspectOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import Inspection
from deploykit.data.probes import one_of_each_shape
from deploykit.graph import legalised
from deploykit.onnxkit.work import size_of
from deploykit.pipeline.rewriting import rewrite
from deploykit.pipeline.subject import study
from deploykit.sources import Model, open_source
from deploykit.targets import TARGETS, target_named
from deploykit.targets.support import unsupported
from deploykit.targets.tensorrt import dla


def inspect(given: Model, options: InspectOptions, progress: Progress = SILENT) -> Inspection:
    target = target_named(options.target)
    with open_source(given, options, progress) as source:
        subject = study(source, options)
    model, rewrites = rewrite(subject, target, options.pconv, progress)
    feeds = one_of_each_shape(subject.signature)[0]
    return Inspection(
        source=source.name,
        target=target.name,
        rewrites=rewrites,
        before=size_of(source.raw.graph),
        after=size_of(model.graph),
        unsupported={
            name: unsupported(legalised(model, feeds, each).graph if each.operators else model.graph, each)
            for name, each in TARGETS.items()
            if each.builds_engine or each.backend == "ort"  # The others show what they lack only as they convert.
        },
        dla_fallbacks=dla.fallbacks(model.graph) if target.builds_engine else {},
        notes=subject.input_notes,
    )
