"""Finds the channels that can only be removed together, as DepGraph does (Fang et al. 2023).

A *unit* is a set of such channels, in any number of tensors. An Add ties the channels of its operands, a Concat ties
each of its channels to the one that it copies, and so on. A dense layer ties nothing, so units end there. A unit that
touches an input, an output or a node that is not understood is never removed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.disjoint_sets import DisjointSets
from deploykit.core.record import Array
from deploykit.onnxkit.nodes import attribute, constant, operands, shape_of, variables
from deploykit.onnxkit.operators import Trait, has_trait
from deploykit.passes.prune.layers import is_dense, is_layer
from deploykit.passes.rewrite.channels import links_to
from deploykit.passes.rewrite.reading import forget

_ELEMENTWISE = Trait.NON_LINEAR | Trait.FUSES_INTO_LAYER


class Tie(NamedTuple):
    """Each of these channels of one tensor goes or stays with the matching one of the other's."""

    first: ir.Value
    first_channels: Array
    second: ir.Value
    second_channels: Array


class Family(NamedTuple):
    """Removable units that lie in the same tensors, so that removing any one of them saves the same time."""

    units: Array
    tensors: tuple[ir.Value, ...]
    channels_per_unit: int  # In each layer that writes them, a unit is a multiple of this many channels.


@dataclass(frozen=True)
class Coupling:
    units: dict[ir.Value, Array]  # The unit of each channel, for every tensor that has channels.
    families: list[Family]
    unit_count: int

    @classmethod
    def of(cls, graph: ir.Graph) -> "Coupling":
        tensors = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        channels: dict[ir.Value, Array] = {}
        channel_count = 0
        for value in filter(_has_channels, tensors):
            channels[value] = channel_count + np.arange(shape_of(value)[1])
            channel_count += shape_of(value)[1]

        tied: DisjointSets[int] = DisjointSets()
        fixed_tensors = [*graph.inputs, *graph.outputs]
        for node in graph:
            ties = _ties(node)
            if ties is None:
                fixed_tensors += [*variables(node), *node.outputs]
            for tie in ties or ():
                firsts = channels[tie.first][tie.first_channels].tolist()
                seconds = channels[tie.second][tie.second_channels].tolist()
                for first, second in zip(firsts, seconds, strict=True):
                    tied.join(first, second)
        forget(graph)

        representatives = [tied.representative(channel) for channel in range(channel_count)]
        distinct, unit_of_channel = np.unique(representatives, return_inverse=True)
        units = {value: unit_of_channel[own] for value, own in channels.items()}
        fixed_units = {unit for value in fixed_tensors if value in units for unit in units[value].tolist()}
        return cls(units, list(_families(units, fixed_units)), len(distinct))


def _has_channels(value: ir.Value) -> bool:
    return len(shape_of(value)) >= 2


def _families(units: dict[ir.Value, Array], fixed_units: set[int]) -> Iterator[Family]:
    places_of_unit = defaultdict(list)
    for value, own_units in units.items():
        for unit, channels in Counter(own_units.tolist()).items():
            if unit not in fixed_units:
                places_of_unit[unit].append((value, channels))
    units_by_places = defaultdict(list)
    for unit, places in places_of_unit.items():
        units_by_places[tuple(places)].append(unit)
    for shared_places, members in units_by_places.items():
        written = [channels for value, channels in shared_places if (node := value.producer()) and is_layer(node)]
        if written:
            yield Family(np.array(members), tuple(value for value, _ in shared_places), math.gcd(*written))


def _ties(node: ir.Node) -> list[Tie] | None:
    """Returns the ties across a node, or None if its channels cannot be removed."""
    if node.domain or not variables(node) or not all(map(_has_channels, node.outputs)):
        return None
    if is_dense(node):
        return []
    if is_layer(node):
        return _ties_within_groups(node)
    if has_trait(node, _ELEMENTWISE) or node.op_type in ("Sub", "Sum"):
        return _elementwise_ties(node)
    if not _can_be_narrowed(node):
        return None
    ties = []
    for output in node.outputs:
        links = links_to(output)
        if not links:
            return None
        ties += [Tie(link.source, np.array(link.read), output, np.array(link.write)) for link in links]
    return ties


def _ties_within_groups(conv: ir.Node) -> list[Tie]:
    """Makes a unit of each group, with its inputs and its outputs. A depthwise group has one of each."""
    source, output = operands(conv)[0], conv.outputs[0]
    groups: int = attribute(conv, "group")
    inputs_per_group = shape_of(source)[1] // groups
    ties = []
    for value in (source, output):
        channels = np.arange(shape_of(value)[1])
        group_of_channel = channels // (len(channels) // groups)
        ties.append(Tie(source, group_of_channel * inputs_per_group, value, channels))
    return ties


def _elementwise_ties(node: ir.Node) -> list[Tie] | None:
    output = node.outputs[0]
    shape = shape_of(output)
    if any(len(shape_of(source)) != len(shape) for source in variables(node)):
        return None
    channels = np.arange(shape[1])
    # An operand with one channel, such as a spatial attention map, is broadcast over however many remain.
    ties = [Tie(source, channels, output, channels) for source in variables(node) if shape_of(source)[1] == shape[1]]
    return ties or None


def _can_be_narrowed(node: ir.Node) -> bool:
    """Returns whether `narrowing.py` can bring everything in the node that counts channels up to date."""
    if node.op_type == "Resize":
        takes_sizes = len(node.inputs) > 3 and node.inputs[3] is not None
        return not takes_sizes or constant(node, 3) is not None
    if node.op_type == "Reshape":
        return constant(node, 1) is not None
    others = ("BatchNormalization", "Concat", "Flatten", "Pad", "ReduceMean", "Slice", "Split")
    return has_trait(node, Trait.POOLS) or node.op_type in others
