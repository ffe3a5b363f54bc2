"""Removing what is dead changes no output, on graphs that are generated from the blocks that couple channels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_equal_outputs, randomised, traced
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from deploykit.data.probes import probe
from deploykit.onnxkit.nodes import constant, shape_of
from deploykit.onnxkit.session import Session
from deploykit.passes.prune.choosing import Chooser, Saliency
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.cuts import Branch, find_cuts
from deploykit.passes.prune.layers import BIAS, KERNEL, is_dense, is_layer, set_constant
from deploykit.passes.prune.narrowing import Narrowing
from deploykit.passes.prune.student import Student
from deploykit.passes.rewrite.simplify import simplified
from deploykit.targets.registry import TARGETS

WIDTH = 16


class Block(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def conv(inputs=WIDTH, outputs=WIDTH, taps=1, groups=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, padding=taps // 2, groups=groups), nn.SiLU())


def split_pconv(x, spatial):
    first, rest = x.split([4, WIDTH - 4], 1)
    return torch.cat([spatial(first), rest], 1)


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


BLOCKS = {
    "dense": lambda: conv(taps=3),
    "residual": lambda: Block(lambda x, f: x + f(x), nn.Sequential(conv(outputs=24), nn.Conv2d(24, WIDTH, 1))),
    "concat": lambda: Block(lambda x, f, g, mix: mix(torch.cat([f(x), x, g(x)], 1)), conv(), conv(), conv(3 * WIDTH)),
    "twice in a concat": lambda: Block(lambda x, mix: mix(torch.cat([x, x.relu()], 1)), conv(2 * WIDTH)),
    "PConv by Split": lambda: Block(split_pconv, conv(4, 4, 3)),
    "PConv by Slice": lambda: Block(lambda x, f: torch.cat([x[:, :-6], f(x[:, -6:])], 1), conv(6, 6, 3)),
    "halves added": lambda: Block(lambda x, f: f(torch.add(*x.chunk(2, 1))), conv(WIDTH // 2)),
    "depthwise": lambda: conv(taps=3, groups=WIDTH),
    "multiplier": lambda: nn.Sequential(conv(outputs=2 * WIDTH, taps=3, groups=WIDTH), conv(2 * WIDTH)),
    "grouped": lambda: conv(taps=3, groups=4),
    "excitation": lambda: Block(lambda x, f: x * f(x.mean((2, 3), keepdim=True)).sigmoid(), conv()),
    "spatial gate": lambda: Block(lambda x, f: x * f(x).sigmoid(), nn.Conv2d(WIDTH, 1, 1)),
    "product": lambda: Block(lambda x, f, g: f(x) * g(x), conv(), conv()),
    "per channel": lambda: nn.Sequential(nn.BatchNorm2d(WIDTH), nn.PReLU(WIDTH), nn.GELU()),
    "down and up": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.AvgPool2d(3, 1, 1)),
    "resized to a size": lambda: nn.Upsample((8, 8), mode="bilinear"),
    "padded": lambda: nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(WIDTH, WIDTH, 3)),
    "shuffle": lambda: Block(shuffled),
    "softmax": lambda: nn.Softmax(1),
    "group norm": lambda: nn.GroupNorm(2, WIDTH),
}
HEADS = {
    "map": lambda: nn.Conv2d(WIDTH, 5, 1),
    "flatten": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 5)),
    "view": lambda: Block(lambda x, f: f(x.amax(2, True).mean(3, True).view(1, WIDTH)), nn.Linear(WIDTH, 5)),
    "pooled view": lambda: Block(lambda x, f: f(x.mean((2, 3), True).view(1, WIDTH)), nn.Linear(WIDTH, 5)),
}


def student_of(*modules, **options):
    source = traced(randomised(nn.Sequential(*modules)), size=(8, 8), **options)
    feeds = probe(source.inputs, None, 0).feeds
    return Student.unpruned(simplified(source.traced_model, feeds), feeds), feeds


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=2, max_size=6), st.sampled_from(list(HEADS)), st.integers(0, 99)
)
def test_removing_dead_channels_changes_no_output(blocks, head, seed):
    torch.manual_seed(seed)
    student, feeds = student_of(conv(), *(BLOCKS[name]() for name in blocks), HEADS[head]())
    coupling = Coupling.of(student.model.graph)
    narrowing = Narrowing(coupling)
    rng = np.random.default_rng(seed)
    for family in coupling.families:
        narrowing.is_kept[rng.permutation(family.units)[: len(family.units) // 2]] = False
    for layer in filter(is_dense, student.model.graph):  # A channel is dead once no dense layer reads it.
        kernel = constant(layer, KERNEL).copy()
        kernel[:, ~narrowing.kept_channels(layer.inputs[0])] = 0
        set_constant(layer, KERNEL, kernel)
    wanted = Session(student.model)(feeds)
    channels_before = sum(map(len, student.channels.values()))

    pruned = student.without(narrowing, [], feeds)

    assert_equal_outputs(wanted, Session(pruned.model)(feeds))
    widths = {node.outputs[0].name: len(constant(node, KERNEL)) for node in pruned.model.graph if is_layer(node)}
    assert widths == {name: len(channels) for name, channels in pruned.channels.items()}
    assert sum(widths.values()) < channels_before


@pytest.mark.parametrize("name", BLOCKS)
def test_channels_are_followed_through_what_is_understood_and_nothing_else(name):
    student, _ = student_of(BLOCKS[name](), conv(), HEADS["map"]())
    stem = next(filter(is_layer, student.model.graph)).outputs[0]
    is_removable = any(stem in family.tensors for family in Coupling.of(student.model.graph).families)
    assert is_removable == (name not in ("shuffle", "softmax", "group norm"))


@pytest.mark.parametrize(("block", "layers_lost"), [("residual", 2), ("concat", 1)])
def test_removing_a_dead_branch_changes_no_output_and_takes_its_layers_along(block, layers_lost):
    student, feeds = student_of(BLOCKS[block](), HEADS["map"]())
    *_, branch = (cut for cut in find_cuts(student.model.graph) if isinstance(cut, Branch))
    last_layer = [node for node in student.model.graph if is_layer(node)][2]
    for position in (KERNEL, BIAS):
        set_constant(last_layer, position, np.zeros_like(constant(last_layer, position)))
    wanted, layers = Session(student.model)(feeds), len(student.channels)

    pruned = student.without(Narrowing(Coupling.of(student.model.graph)), [branch], feeds)

    assert_equal_outputs(wanted, Session(pruned.model)(feeds))
    assert len(pruned.channels) == layers - layers_lost


@pytest.mark.parametrize(("target", "kept"), [("onnxruntime", 64), ("jetpack6", 72)])
def test_the_least_salient_channels_go_down_to_a_multiple_that_the_target_likes(target, kept):
    student, feeds = student_of(conv(outputs=75), conv(75, 64, 3), nn.Conv2d(64, 5, 1))
    graph, cost = student.model.graph, TARGETS[target].cost
    coupling, before = Coupling.of(graph), cost(list(graph))
    wide = next(node.outputs[0] for node in graph if shape_of(node.outputs[0])[1] == 75)
    errors = np.full(coupling.unit_count, 1e6)
    errors[coupling.units[wide]] = np.arange(75)
    chooser = Chooser(coupling, Saliency(errors, {}), cost)
    saving = chooser.save(1e-6)

    pruned = student.without(chooser.narrowing, [], feeds)

    assert before - cost(list(pruned.model.graph)) == pytest.approx(saving)
    assert [len(channels) for channels in pruned.channels.values()] == [WIDTH, kept, 64, 5]
    assert pruned.channels[wide.name].tolist() == list(range(75 - kept, 75))


def test_a_bypass_connects_the_readers_to_the_layers_input():
    student, feeds = student_of(conv(outputs=24), conv(24, 8, 3), nn.Softmax(1))
    bypass = next(cut for cut in find_cuts(student.model.graph) if shape_of(cut.lost)[1] == 24)
    pruned = student.without(Narrowing(Coupling.of(student.model.graph)), [bypass], feeds)
    kernels = [constant(node, KERNEL).shape for node in pruned.model.graph if is_layer(node)]
    assert kernels == [(WIDTH, 3, 1, 1), (8, WIDTH, 3, 3)]
    assert [each.shape for each in Session(pruned.model)(feeds).values()] == [(1, 8, 8, 8)]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=3, max_size=8), st.integers(0, 99))
def test_any_choice_of_channels_and_cuts_leaves_a_graph_that_runs(blocks, seed):
    student, feeds = student_of(*(BLOCKS[name]() for name in blocks), HEADS["map"]())
    wanted, rng = Session(student.model)(feeds), np.random.default_rng(seed)
    cost = replace(TARGETS["jetpack6"].cost, alignment=2)
    for _ in range(2):
        graph = student.model.graph
        coupling = Coupling.of(graph)
        saliency = Saliency(rng.random(coupling.unit_count), {cut: 100 * rng.random() for cut in find_cuts(graph)})
        chooser = Chooser(coupling, saliency, cost)
        chooser.save(cost(list(graph)) / 3)
        student = student.without(chooser.narrowing, chooser.cuts, feeds)
    got = Session(student.model)(feeds)
    assert {name: each.shape for name, each in got.items()} == {name: each.shape for name, each in wanted.items()}
