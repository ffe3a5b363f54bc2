"""`deploykit build`: from a bundle to a verified engine."""

from deploykit.bundle.building import build_bundle
from deploykit.bundle.reading import Bundle
from deploykit.commands.options import BuildOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.gate.own_metric import OwnMetric
from deploykit.results import BuildResult


def run(options: BuildOptions, progress: Progress = SILENT) -> BuildResult:
    bundle = Bundle.open(options.bundle)
    dataset = options.data.dataset if options.data else None
    return build_bundle(bundle, options, progress, dataset, options.val_images, OwnMetric.from_options(options))
