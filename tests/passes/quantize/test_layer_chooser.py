"""The choice of INT8 layers, on a chain of convolutions whose errors and costs are given."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.onnxkit.nodes import new_constant
from deploykit.passes.quantize.fusion import Fusions
from deploykit.passes.quantize.fusion_search import FusionChooser
from deploykit.passes.quantize.search import LayerChooser, LayerGroup

CHANNELS = 10
WORK = CHANNELS * CHANNELS  # Each layer is a 1x1 convolution of one pixel.


def chain(names):
    shape = ir.Shape([1, CHANNELS, 1, 1])
    value = ir.Value(name="input", shape=shape)
    convs = []
    for name in names:
        kernel = new_constant(np.ones((CHANNELS, CHANNELS, 1, 1), np.float32))
        convs.append(ir.Node("", "Conv", [value, kernel], name=name))
        value = convs[-1].outputs[0]
        value.shape = shape
    return convs


class GivenCosts:
    def __init__(self, savings, conversion):
        self._savings = savings
        self._conversion = conversion

    def int8_saving(self, conv):
        return self._savings.get(conv.name, 10)

    def conversion(self, value):
        return self._conversion


def chosen(errors, *, least_layers, savings=None, conversion=1, fallback_copies=0):
    """Returns the names of the INT8 layers, in a chain whose layers are named a, b, c and so on."""
    convs = chain("abcdef"[: len(errors)])
    groups = [LayerGroup((conv,), error) for conv, error in zip(convs, errors, strict=True)]
    chooser = LayerChooser(groups, GivenCosts(savings or {}, conversion), fallback_copies)
    return "".join(conv.name for conv in chooser.choose(least_layers * WORK))


@pytest.mark.parametrize(("least_layers", "expected"), [(4, "abcd"), (3.5, "abcd"), (3, "acd"), (2, "ac"), (1, "a")])
def test_the_worst_layers_go_to_float_while_enough_work_stays(least_layers, expected):
    assert chosen([0.1, 0.4, 0.2, 0.3], least_layers=least_layers) == expected


def test_of_two_equally_bad_layers_the_one_that_saves_less_time_goes():
    assert chosen([0.4, 0.4, 0.2], least_layers=2, savings={"a": 8}) == "bc"
    assert chosen([0.4, 0.4, 0.2], least_layers=2, savings={"b": 8}) == "ac"


def test_the_ranking_by_work_wins_where_it_leaves_less_error():
    # By its error for the time saved, c is the worst. But the limit allows one move, and moving a removes more error.
    assert chosen([0.6, 0.1, 0.3], least_layers=2, savings={"c": 2}) == "bc"


def test_a_layer_that_cannot_pay_for_its_conversion_leaves_with_its_last_neighbour():
    errors = [0.01, 0.69, 0.2, 0.1]
    assert chosen(errors, least_layers=2) == "ad"
    assert chosen(errors, least_layers=2, savings={"a": 0.5}) == "cd"


def test_a_lone_layer_is_int8_only_if_it_pays_for_its_conversion():
    assert chosen([1], least_layers=1, conversion=9) == "a"
    assert chosen([1], least_layers=1, conversion=11) == ""


def test_the_copies_around_a_float_layer_count_against_the_limit():
    errors = [0.1, 0.4, 0.2, 0.3]
    assert chosen(errors, least_layers=2, conversion=2) == "ac"
    assert chosen(errors, least_layers=2, conversion=2, fallback_copies=1) == "acd"


def test_layers_that_read_one_tensor_move_together():
    a, c = chain("ac")
    b = ir.Node("", "Conv", a.inputs, name="b")
    b.outputs[0].shape = a.outputs[0].shape
    chooser = LayerChooser([LayerGroup((a, b), 0.9), LayerGroup((c,), 0.1)], GivenCosts({}, conversion=1))
    assert chooser.choose(2 * WORK) == [a, b]
    assert chooser.choose(1 * WORK) == [c]


def test_a_strict_limit_keeps_even_a_layer_that_loses_time():
    (conv,) = chain("a")
    assert LayerChooser([LayerGroup((conv,), 1)], GivenCosts({}, 11)).choose(WORK, is_strict=True) == [conv]


def chosen_for_tensorrt(errors, *, least_layers, conversion, **limits):
    convs = chain("abcdefgh"[: len(errors)])
    graph = ir.Graph(convs[0].inputs[:1], convs[-1].outputs, nodes=convs)
    groups = [LayerGroup((conv,), error) for conv, error in zip(convs, errors, strict=True)]
    chooser = FusionChooser(groups, Fusions(graph, convs), GivenCosts({}, conversion), latency=100)
    return "".join(conv.name for conv in chooser.choose(least_layers * WORK, **limits))


def test_a_float_layer_goes_where_it_adds_no_reformat_unless_its_error_is_worth_two():
    assert chosen_for_tensorrt([0.32, 0.1, 0.38, 0.2], least_layers=3, conversion=5) == "bcd"
    assert chosen_for_tensorrt([0.1, 0.1, 0.7, 0.1], least_layers=3, conversion=5) == "abd"


def test_by_cost_a_layer_stays_in_int8_unless_it_has_more_of_the_error_than_it_saves_of_the_time():
    errors = [0.7, *[0.3 / 7] * 7]
    assert chosen_for_tensorrt(errors, least_layers=1, conversion=1, only_if_it_pays=True) == "bcdefgh"
    assert len(chosen_for_tensorrt(errors, least_layers=1, conversion=1)) == 1
