from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import common
from deploykit.core.options import CheckOptions, Precision


def check(
    model: Annotated[
        Path, Argument(help="A checkpoint or an ONNX file; or a bundle, to check against its own samples.")
    ],
    exported: Annotated[Path | None, Argument(help="A bundle, or an ONNX file from any exporter.")] = None,
    data: common.Data = None,
    engine: common.Engine = None,
    max_drop: common.MaxDrop = None,
    min_score: common.MinScore = None,
    val_images: common.ValImages = None,
    precision: Annotated[
        Precision | None, Option(help="The precision to expect. An FP16 or INT8 file needs this, or labelled images.")
    ] = None,
    atol: Annotated[float | None, Option(help="Hold each value to atol + rtol * |reference| instead.")] = None,
    rtol: Annotated[float | None, Option(help="See --atol.")] = None,
    conf: common.Conf = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a summary for a pull request.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write the HTML report.")] = None,
    code: common.Code = None,
    arch: common.Arch = None,
    task: common.Task = None,
    imgsz: common.Imgsz = None,
    batch: common.Batch = None,
    dynamic: common.Dynamic = False,
    mean: common.Mean = None,
    std: common.Std = None,
    bgr: common.Bgr = None,
    resize: common.ResizeMode = None,
    interpolation: common.Filter = None,
    seed: common.Seed = 0,
    as_json: common.Json = False,
) -> None:
    """The parity gate: does an export still compute what the model does?"""
    typed = dict(locals())
    with common.running():
        options = common.options_from(CheckOptions, typed)
        from deploykit.pipeline.check import check
        from deploykit.report import terminal, wording

        result = check(model, exported, options, terminal.Bars())
    common.show(
        result,
        wording.check_headline(result),
        (*wording.layer_rows(result.layers), *wording.parity_rows(result.parity)),
        result.notes,
        as_json=as_json,
    )
