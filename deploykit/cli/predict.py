from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import common
from deploykit.core.errors import counted
from deploykit.core.options import DEFAULT_IOU, PredictOptions


def predict(
    bundle: common.Bundle,
    source: Annotated[Path, Argument(help="An image, a folder of them, or a video.")],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="For the results, if not ./<name>_predictions.")
    ] = None,
    conf: common.Conf = None,
    iou: common.Iou = DEFAULT_IOU,
    engine: common.Engine = None,
    provider: common.OrtProvider = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Run a bundle, and write drawn results and JSON."""
    typed = dict(locals())
    with common.running():
        options = common.options_from(PredictOptions, typed)
        from deploykit.pipeline.predict import predict
        from deploykit.report import terminal, wording

        result = predict(bundle, source, options, terminal.Bars())
    common.show(result, counted(result.images, "image"), wording.predict_rows(result), result.notes, as_json=as_json)
