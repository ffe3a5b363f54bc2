"""Each rewrite for TensorRT that adds multiply-adds, against TensorRT-RTX's plan before and after it"""

from unittest import mock

import numpy as np
import onnx_ir as ir

from benchmarks import peers
from benchmarks.common import DEMO_MODEL, SHARED, WORK, judge, record
from deploykit.core.choices import Precision
from deploykit.core.plan import Plan
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.shapes import annotate_shapes
from deploykit.onnxkit.work import multiply_adds
from deploykit.passes.rewrite.driver import Driver
from deploykit.passes.rewrite.exact import optimize
from deploykit.targets.registry import TARGETS

TARGET = TARGETS["tensorrt"]
# Neither adds work that the device does not do anyway: it pads channels itself, and a BatchNorm is arithmetic too.
_ADDS_NONE = ("channels aligned", "BatchNorm folded")


def _copy_of(graph):
    """The graph is not in order while a sweep goes on, so it cannot be cloned."""
    return files.to_proto(ir.Model(graph, ir_version=files.IR_VERSION))


def _engine(proto):
    model = ir.from_proto(proto)
    model.graph.sort()
    (path := WORK / "arithmetic.onnx").write_bytes(
        files.to_bytes(TARGET.lower(files.inferred(model), Plan.all_in(Precision.FP16)))
    )
    return judge().engine(path)


def _gains(model, cost):
    """Returns, for each rewrite that adds arithmetic, whether the plan then has fewer kernels or moves fewer bytes."""
    gains = []
    commit = Driver._commit

    def judged(driver, offer):
        if offer.what in _ADDS_NONE:
            return commit(driver, offer)
        work, before = sum(map(multiply_adds, driver.graph)), _copy_of(driver.graph)
        changed = commit(driver, offer)
        if sum(map(multiply_adds, driver.graph)) > work:
            old, new = _engine(before), _engine(_copy_of(driver.graph))
            gains.append(new["kernels"] < old["kernels"] or new["megabytes"] < old["megabytes"])
        return changed

    traced = files.load(peers.traced(model))
    provenance.stamp(traced.graph)
    feeds = {value.name: np.zeros(value.shape.numpy(), np.float32) for value in traced.graph.inputs}
    annotate_shapes(traced, feeds)
    with mock.patch.object(Driver, "_commit", judged):
        optimize(traced, [feeds], TARGET, cost=cost)
    return gains


def measure():
    for model in (DEMO_MODEL, *SHARED):
        for precision, cost in (("FP16", TARGET.cost), ("INT8", TARGET.cost.with_reformats())):
            gains = _gains(model, cost)
            record(f"{model.name}, for {precision}: rewrites that add arithmetic", len(gains))
            record("  of those, with neither fewer kernels nor fewer bytes", gains.count(False), at_most=0)
