"""INT8 convolutions that can write INT8 too: the rewrites, the placement and the search that lead to them."""

import onnx.parser
import onnx_ir as ir
import pytest
import torch
from conftest import DEMO, run
from torch import nn

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.onnxkit import audit
from deploykit.onnxkit.nodes import made_by
from deploykit.passes.quantize.fusion import Fusions

RESIDUAL = """<ir_version: 9, opset_import: ["": 17]> g (float[1,4,8,8] x) => (y) <float[1,1,1,1] w = {1}> {
    [a] a = Conv(x, w)
    [shortcut] shortcut = Conv(a, w)
    [b] b = Conv(a, w)
    [sum] sum = Add(b, shortcut)
    activated = Relu(sum)
    [last] y = Conv(activated, w)
}"""


@pytest.mark.parametrize(
    ("asked", "useful", "reformatted"),
    [
        ("a shortcut b sum last", "a shortcut b sum last", "x"),
        ("a shortcut b last", "a shortcut b last", "activated b shortcut x"),
        ("a b sum last", "a b sum last", "a a shortcut x"),  # `a` writes floats, and is then quantized for `b`.
        ("a shortcut b sum", "a shortcut b sum", "b x"),
        ("b sum", "b", "a b"),  # Nothing around the Add is INT8, so rounding its skip input would gain nothing.
        ("a shortcut sum", "a shortcut", "a a shortcut x"),
    ],
)
def test_the_reformats_of_a_choice_of_layers(asked, useful, reformatted):
    graph = ir.from_proto(onnx.parser.parse_model(RESIDUAL)).graph
    fusions = Fusions(graph, [node for node in graph if node.op_type == "Conv"])
    layers = fusions.without_idle_adds({node for node in graph if node.name in asked.split()})
    assert {node.name for node in layers} == set(useful.split())
    assert sorted(value.name for value in fusions.reformatted(layers)) == reformatted.split()


class Joins(nn.Module):
    """It has an activation after a Concat that another Concat reads, and an Add of two convolutions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU())
        self.wide, self.narrow = nn.Conv2d(32, 32, 5, padding=2), nn.Conv2d(32, 32, 1)
        self.main = nn.Sequential(nn.Conv2d(96, 32, 3, 2, 1), nn.SiLU())
        self.shortcut = nn.Conv2d(32, 32, 1, 2)
        self.last = nn.Conv2d(32, 8, 3)

    def forward(self, x):
        x = self.stem(x)
        joined = nn.functional.silu(torch.cat([self.wide(x), self.narrow(x)], 1))
        return self.last(torch.relu(self.main(torch.cat([x, joined], 1)) + self.shortcut(x)))


def test_in_full_int8_every_convolution_but_the_last_writes_int8(few_images):
    result = deploykit.export(Joins(), imgsz=32, mean=0, task="tensors", data=few_images / "images", int8_share=100)
    graph = Bundle.open(result.folder).exported_model().graph
    fusion = audit.int8_fusion(graph)
    assert result.int8_share == 1
    assert fusion.in_and_out == fusion.convolutions - 1 >= 4
    assert fusion.reformats == 2  # These are at the input and at the output.
    assert not [node for node in graph if node.op_type == "Sigmoid" and made_by(node.inputs[0], "Concat")]


def test_a_share_that_was_asked_for_is_never_lowered_to_pass(few_images):
    outcome = run("export", DEMO, "--data", few_images, "--int8-share", 100, "--min-score", 99)
    assert outcome.exit_code == 1, outcome.output
    assert "100% of the work" in outcome.stdout


@pytest.mark.parametrize("arguments", [[0.9], [101], [95, "--precision", "fp16"]], ids=str)
def test_a_share_that_makes_no_sense_is_refused(arguments):
    outcome = run("export", DEMO, "--int8-share", *arguments)
    assert outcome.exit_code == 2
    assert "--int8-share" in outcome.stderr
