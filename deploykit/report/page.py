"""Renders report.html, which is one page that needs no network and runs no script."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import cv2
from jinja2 import Environment, PackageLoader, StrictUndefined

from deploykit.core.choices import Precision
from deploykit.core.record import Array
from deploykit.data.preprocess import to_image
from deploykit.report import wording
from deploykit.report.details import ReportDetails
from deploykit.results import CheckResult, ExportResult
from deploykit.tasks.predictions import Mark, View

_MOST_PICTURES = 4
_LEAST_PLOTTED_ERROR = 1e-8  # An error of zero has no place on a logarithmic axis.


class Picture(NamedTuple):
    """An image, with what each model predicts on it."""

    data_url: str
    height: int
    width: int
    sides: list[list[Mark]]  # The reference's marks, and then the exported model's.


def export_page(result: ExportResult, details: ReportDetails) -> str:
    title = f"{result.source} for {result.target}: {wording.export_headline(result)}"
    return _render(title, result, wording.export_rows(result), details)


def check_page(result: CheckResult, details: ReportDetails) -> str:
    return _render(wording.check_headline(result), result, wording.parity_rows(result.parity), details)


def _render(title: str, result: ExportResult | CheckResult, rows: Iterable[wording.Row], details: ReportDetails) -> str:
    templates = Environment(
        loader=PackageLoader("deploykit.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["log10"] = lambda error: math.log10(max(error, _LEAST_PLOTTED_ERROR))
    templates.filters["decimals"] = wording.decimals_for
    modules_by_reason = defaultdict(list)
    for layer in details.layers:
        if layer.reason:
            modules_by_reason[layer.precision, layer.reason].append(layer.module)
    return templates.get_template("page.jinja").render(
        title=title,
        result=result,
        parity=result.parity,
        rows=list(rows),
        details=details,
        precisions=list(Precision),
        modules_by_reason=modules_by_reason,
        pictures=list(islice(_pictures(details), _MOST_PICTURES)),
    )


def _pictures(details: ReportDetails) -> Iterator[Picture]:
    """Yields the images on which the two models differ most, the worst first."""
    task = details.task
    spec = task.signature.inputs[0]
    preprocessing = task.signature.preprocessing
    if preprocessing is None:
        return
    height, width = spec.size
    view = View.of_input(task.signature)
    for outlier in details.outliers:
        if not outlier.outputs:
            continue  # Malformed outputs cannot be drawn.
        for row in range(outlier.batch.images):
            image = to_image(outlier.batch.feeds[spec.name][row], spec, preprocessing)
            predictions = [task.prediction(outputs, row, view) for outputs in outlier.outputs]
            marks = [list(prediction.marks()) for prediction in predictions]
            yield Picture(_data_url(image), height, width, marks)


def _data_url(image: Array) -> str:
    _, jpeg = cv2.imencode(".jpg", image)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
