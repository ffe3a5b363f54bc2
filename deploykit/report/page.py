"""`report.html`: one page that needs no network."""

import onnx_ir as ir
from jinja2 import Environment, PackageLoader, StrictUndefined

from deploykit.core.options import Precision
from deploykit.core.plan import LayerPlan, Plan
from deploykit.core.results import ExportResult
from deploykit.onnxkit.nodes import name_of
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.work import multiply_adds
from deploykit.report import wording


def render_page(result: ExportResult, graph: ir.Graph, plan: Plan) -> str:
    usual = LayerPlan(precision=Precision.FP32 if plan.precision is Precision.FP32 else Precision.FP16)
    layers = [
        (label(node), work, plan.layers.get(name_of(node), usual)) for node in graph if (work := multiply_adds(node))
    ]
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("page.jinja").render(
        result=result, headline=wording.headline(result), rows=wording.export_rows(result), layers=layers
    )
