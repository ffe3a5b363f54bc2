import onnx_ir as ir

from deploykit.core.runtime import LayerTime
from deploykit.predictor.profiling import times_by_module


def test_layers_with_the_same_names_and_time_each_count():
    reformat = LayerTime(names=(), milliseconds=0.25, is_reformat=True)
    (total,) = times_by_module(ir.Graph([], [], nodes=[]), [reformat] * 3)
    assert (total.module, total.milliseconds, total.layers) == ("(reformats)", 0.75, 3)
