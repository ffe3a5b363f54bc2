"""`deploykit predict`: runs a bundle on images, a video or a camera."""

from pathlib import Path

from deploykit.bundle.reading import Bundle
from deploykit.commands.options import PredictOptions
from deploykit.core.logs import logged_stage
from deploykit.core.progress import SILENT, Progress
from deploykit.predictor.addresses import address_of
from deploykit.predictor.loading import load_predictor
from deploykit.predictor.saving import require_safe_folder, save_predictions
from deploykit.results import PredictResult


def run(options: PredictOptions, progress: Progress = SILENT) -> PredictResult:
    source = address_of(options.source)
    folder = options.output or Path(f"{source.stem}_predictions")
    require_safe_folder(source, folder)
    with logged_stage("load"):
        predictor = load_predictor(Bundle.open(options.bundle), options)
    with predictor, logged_stage("predict"):
        return save_predictions(predictor, source, folder, options.max_frames, progress)
