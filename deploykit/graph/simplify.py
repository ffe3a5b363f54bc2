"""Constant folding and general clean-up, by onnxsim."""

import onnx_ir as ir
import onnxsim
from onnx_ir.passes import common

from deploykit.core.record import Tensors
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.activations import mark_activations
from deploykit.onnxkit.session import annotate_shapes

# Merging layers is left to our own rules, which work in float64 and keep track of names and origins.
_SKIPPED = [
    "eliminate_common_subexpression",
    "fuse_add_bias_into_conv",
    "fuse_bn_into_conv",
    "fuse_consecutive_concats",
    "fuse_consecutive_slices",
    "fuse_mul_into_conv",
    "fuse_pad_into_conv",
    "fuse_preceding_mul_into_conv",
    "fuse_qkv",
]


def simplify(model: ir.Model, feeds: Tensors) -> ir.Model:
    """A copy in which every constant is an initializer, and every tensor has the shape that `feeds` gives it."""
    proto, _ = onnxsim.simplify(files.to_proto(model), skipped_optimizers=_SKIPPED)
    del proto.metadata_props[:]
    del proto.graph.value_info[:]
    simplified = files.from_proto(proto)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(simplified)
    provenance.restore(simplified.graph, model.graph)
    annotate_shapes(simplified, feeds)
    mark_activations(simplified.graph)
    return simplified
