"""`report.html`: one page that needs no network and runs no script."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
from jinja2 import Environment, PackageLoader, StrictUndefined

from deploykit.core.options import Precision
from deploykit.core.results import CheckResult, ExportResult
from deploykit.data.preprocess import denormalise
from deploykit.report import wording
from deploykit.report.evidence import Evidence
from deploykit.tasks.base import Mark

_PICTURES = 4


class Picture(NamedTuple):
    source: str
    width: int
    height: int
    sides: tuple[list[Mark], list[Mark]]


def export_page(result: ExportResult, evidence: Evidence) -> str:
    title = f"{result.source} for {result.target}: {wording.headline(result)}"
    return _render(title, result, wording.export_rows(result), evidence)


def check_page(result: CheckResult, evidence: Evidence) -> str:
    return _render(wording.check_headline(result), result, wording.parity_rows(result.parity), evidence)


def _render(title: str, result: ExportResult | CheckResult, rows: Iterable[wording.Row], evidence: Evidence) -> str:
    templates = Environment(
        loader=PackageLoader("deploykit.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["log10"] = lambda value: math.log10(max(value, 1e-8))
    reasons = defaultdict(list)
    for layer in evidence.layers:
        if layer.plan.reason:
            reasons[layer.plan.precision, layer.plan.reason].append(layer.module)
    return templates.get_template("page.jinja").render(
        title=title,
        result=result,
        parity=result.parity,
        rows=list(rows),
        evidence=evidence,
        precisions=list(Precision),
        reasons=reasons,
        pictures=list(_pictures(evidence))[:_PICTURES],
    )


def _pictures(evidence: Evidence) -> Iterator[Picture]:
    task, how = evidence.task, evidence.task.signature.preprocessing
    for outlier in evidence.outliers if how else ():
        for image, reference, candidate in zip(
            *outlier.batch.feeds.values(), outlier.reference, outlier.candidate, strict=False
        ):
            assert how is not None
            jpeg = base64.b64encode(cv2.imencode(".jpg", denormalise(image, how))[1].tobytes()).decode()
            yield Picture(
                f"data:image/jpeg;base64,{jpeg}",
                image.shape[2],
                image.shape[1],
                (task.marks(reference), task.marks(candidate)),
            )
