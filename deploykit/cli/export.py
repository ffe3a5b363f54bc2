from pathlib import Path
from typing import Annotated

from typer import Option

from deploykit.cli import common
from deploykit.core.options import ExportOptions, PConvForm, Precision


def export(
    model: common.Model,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="The bundle, if not ./<name>_deploy.")
    ] = None,
    fp16_pconv: Annotated[
        bool, Option("--fp16-pconv", help="INT8 wherever it is safe, with every PConv in FP16.")
    ] = False,
    precision: Annotated[Precision | None, Option(help="If not the target's own: fp16 for TensorRT.")] = None,
    int8_head: Annotated[bool, Option("--int8-head", help="INT8 in the head's convolutions alone.")] = False,
    target: common.Target = None,
    data: common.Data = None,
    calib: Annotated[Path | None, Option(metavar="PATH", help="Other images to calibrate on.")] = None,
    max_drop: common.MaxDrop = None,
    min_score: common.MinScore = None,
    val_images: common.ValImages = None,
    conf: common.Conf = None,
    keep_float: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Modules to keep out of INT8. Repeatable.")
    ] = None,
    raw_input: Annotated[bool, Option("--raw-input", help="Take BGR bytes, and normalise them in the graph.")] = False,
    top_k: Annotated[int | None, Option(metavar="N", help="Pick the N best candidates in the graph.")] = None,
    pconv: common.PConv = PConvForm.AUTO,
    tune: Annotated[bool, Option("--tune", help="Choose forms by timing them here, on the target's runtime.")] = False,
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
    """Rewrite, quantise and verify a model, and write its bundle."""
    typed = dict(locals())
    with common.running():
        options = common.options_from(ExportOptions, typed)
        from deploykit.pipeline.export import export
        from deploykit.report import terminal, wording

        result = export(model, options, terminal.Bars())
    rows = (*wording.export_rows(result), *wording.next_rows(result))
    notes = (*result.notes, *(result.engine.notes if result.engine else ()))
    common.show(result, wording.headline(result), rows, notes, as_json=as_json)
