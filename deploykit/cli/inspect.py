from deploykit.cli import common
from deploykit.core.options import InspectOptions, PConvForm


def inspect(
    model: common.Model,
    target: common.Target = None,
    pconv: common.PConv = PConvForm.AUTO,
    code: common.Code = None,
    arch: common.Arch = None,
    data: common.Data = None,
    imgsz: common.Imgsz = None,
    batch: common.Batch = None,
    dynamic: common.Dynamic = False,
    as_json: common.Json = False,
) -> None:
    """Show a model's blocks, what would be rewritten, and which targets can run it. Writes nothing."""
    typed = dict(locals())
    with common.running():
        options = common.options_from(InspectOptions, typed)
        from deploykit.pipeline.inspect import inspect
        from deploykit.report import terminal, wording

        result = inspect(model, options, terminal.Bars())
    title = f"{result.source}, for {result.target}"
    common.show(result, title, wording.inspection_rows(result), result.notes, as_json=as_json)
