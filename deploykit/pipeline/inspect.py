"""What an export would do to a model. Nothing is written."""

from pathlib import Path

from deploykit.core.options import InspectOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import Inspection
from deploykit.data.batches import one_of_each_shape
from deploykit.graph import legalised
from deploykit.onnxkit.work import size_of
from deploykit.pipeline.rewriting import rewrite
from deploykit.pipeline.subject import study
from deploykit.sources import open_source
from deploykit.targets import TARGETS, target_named
from deploykit.targets.support import unsupported


def inspect(path: Path, options: InspectOptions, progress: Progress = SILENT) -> Inspection:
    target = target_named(options.target)
    with open_source(path, options, progress) as source:
        subject = study(source, path, options, data=None)
    model, rewrites = rewrite(subject, target, options.pconv, progress)
    feeds = one_of_each_shape(subject.signature)[0]
    return Inspection(
        source=path.name,
        target=target.name,
        rewrites=rewrites,
        before=size_of(source.raw.graph),
        after=size_of(model.graph),
        unsupported={name: unsupported(legalised(model, feeds, each).graph, each) for name, each in TARGETS.items()},
        notes=subject.input_notes,
    )
