"""Exact rewrites of the traced graph. Between two non-linearities a network is affine, whatever its classes are called."""

import onnx_ir as ir

from deploykit.core.options import PConvForm
from deploykit.core.record import Tensors
from deploykit.core.results import Rewrites
from deploykit.core.target import TargetSpec
from deploykit.graph import pconv
from deploykit.graph.driver import Driver
from deploykit.graph.rules.collapse import collapse, merge
from deploykit.graph.rules.distribute import distribute_activation
from deploykit.graph.rules.pconv_form import pconv_in_form
from deploykit.graph.rules.slice_assignment import slice_assignment
from deploykit.graph.rules.split_convolution import split_convolution
from deploykit.graph.simplify import simplify


def optimise(
    raw: ir.Model, feeds: Tensors, target: TargetSpec, form: PConvForm = PConvForm.AUTO
) -> tuple[ir.Model, Rewrites]:
    """The cheapest equal graph that the rules can find. `raw` is left as it is."""
    model = simplify(raw, feeds)
    driver = Driver(model.graph, target.cost)
    driver.run(slice_assignment)
    driver.run(merge)
    matches = pconv.recognise(model.graph)
    if form is not PConvForm.AUTO:
        for match in matches:
            driver.take_best(pconv_in_form(match, form, driver))
    driver.run(collapse, distribute_activation, split_convolution)
    model = simplify(model, feeds)

    surviving = {value.name for node in model.graph for value in node.outputs}
    marked = pconv.convolutions_by_block(model.graph)
    return model, Rewrites(
        applied=dict(driver.applied),
        declined=tuple(dict.fromkeys(why for tensor, why in driver.declined.items() if tensor in surviving)),
        blocks=tuple(pconv.describe(match.block, marked[match.block.name]) for match in matches),
    )
