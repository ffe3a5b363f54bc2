"""Exact rewrites of the traced graph. Between two non-linearities a network is affine, whatever its classes are."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import onnx_ir as ir

from deploykit.core.options import PConvForm
from deploykit.core.record import Tensors
from deploykit.core.results import Rewrites
from deploykit.core.target import Referee, TargetSpec
from deploykit.graph import pconv
from deploykit.graph.assignments import find_assignments
from deploykit.graph.driver import Driver
from deploykit.graph.explicit import make_explicit
from deploykit.graph.reading import forget
from deploykit.graph.rules.align_channels import align_channels
from deploykit.graph.rules.collapse import collapse, merge
from deploykit.graph.rules.dead_channels import dead_channels
from deploykit.graph.rules.distribute import distribute_activation
from deploykit.graph.rules.expectation import expectation
from deploykit.graph.rules.filled_border import filled_border
from deploykit.graph.rules.join_siblings import join_siblings
from deploykit.graph.rules.layer_norm import layer_norm
from deploykit.graph.rules.pconv_form import pconv_in_form
from deploykit.graph.rules.slice_assignment import slice_assignment
from deploykit.graph.rules.split_convolution import split_convolution
from deploykit.graph.simplify import simplified, tidied


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """The search makes millions of short-lived objects, and each full collection would walk all of PyTorch."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(50_000, middle, old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@_without_full_collections()
def optimise(
    raw: ir.Model,
    feeds: Sequence[Tensors],
    target: TargetSpec,
    form: PConvForm = PConvForm.AUTO,
    referee: Referee | None = None,
) -> tuple[ir.Model, Rewrites]:
    """The cheapest equal graph that the rules can find. `raw` is left as it is.

    Costs are for the first of `feeds`. A dynamic graph needs a second, of another shape.
    """
    # onnxsim's time grows with the square of the weights' number, so it waits until the plain branches are merged.
    model = tidied(raw, feeds[0])
    first = Driver(model.graph, target.cost)
    first.sweep(model.graph, merge)
    model = simplified(model, feeds[0])
    driver = Driver(model.graph, target.cost, prices=first.prices, applied=first.applied)
    if assignments := find_assignments(model, feeds):
        driver.run(partial(filled_border, assignments))
        driver.run(partial(slice_assignment, assignments))
    driver.run(merge)

    matches = {match.concat: match for match in pconv.recognise(model.graph)}
    if form is not PConvForm.AUTO:
        driver.sweep(matches, partial(pconv_in_form, matches, form))
    driver.referee = referee
    driver.run(dead_channels)
    # Aligning comes first as well, or `collapse` would take apart each Concat that it could have made cheap.
    align = partial(align_channels, target.alignment)
    driver.run(align)
    driver.run(collapse, distribute_activation, split_convolution, join_siblings, expectation)
    driver.run(partial(layer_norm, target))
    driver.run(align)
    forget(model.graph)
    make_explicit(model.graph)

    surviving = {value.name for node in model.graph for value in node.outputs}
    marked = pconv.convolutions_by_block(model.graph)
    return model, Rewrites(
        applied=dict(driver.applied),
        declined=tuple(dict.fromkeys(why for tensor, why in driver.declined.items() if tensor in surviving)),
        blocks=tuple(pconv.describe(match.block, marked[match.block.name]) for match in matches.values()),
    )


def legalised(model: ir.Model, feeds: Tensors, target: TargetSpec) -> ir.Model:
    """A copy in which the operators that `target` lacks are spelled with others, where they can be."""
    model = tidied(model, feeds)
    Driver(model.graph, target.cost).run(partial(layer_norm, target))
    return model
