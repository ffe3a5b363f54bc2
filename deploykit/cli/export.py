from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from deploykit.cli import common
from deploykit.core.options import DEFAULT_CONF, ExportOptions, PConvForm, Precision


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
    conf: Annotated[float, Option(metavar="P", help="The score from which you use a detection.")] = DEFAULT_CONF,
    keep_float: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Modules to keep out of INT8. Repeatable.")
    ] = None,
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
    as_json: common.Json = False,
) -> None:
    """Rewrite, quantise and verify a model, and write its bundle."""
    typed = dict(locals())
    with common.running(as_json):
        options = common.options_from(ExportOptions, typed)
        from deploykit.pipeline.export import export
        from deploykit.report import terminal, wording

        result = export(model, options, terminal.Bars())
    terminal.print_notes(result.notes)
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
    else:
        rows = (*wording.export_rows(result), *wording.next_rows(result))
        terminal.print_summary(wording.headline(result), rows, passed=result.parity.passed)
    raise typer.Exit(0 if result.parity.passed else common.GATE_FAILED)
