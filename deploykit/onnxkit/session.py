"""Running a graph on ONNX Runtime's CPU provider."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir
import onnxruntime

from deploykit.core.errors import DeploykitError
from deploykit.core.parallel import CORES, WORKERS
from deploykit.core.record import Tensors
from deploykit.onnxkit.files import to_proto
from deploykit.onnxkit.nodes import MEASURED_SHAPE, name_of

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}, CPUExecutionProvider"


class Session:
    """A `Runner`. `taps` names inner tensors to return beside the outputs.

    A `pooled` session takes one worker's share of the cores, for use under `ordered_map`.
    """

    def __init__(
        self, model: ir.Model, taps: Iterable[str] = (), *, optimise: bool = True, pooled: bool = False
    ) -> None:
        proto = to_proto(model)
        outputs = {output.name for output in proto.graph.output}
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(taps) if name not in outputs)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = CORES // WORKERS if pooled else CORES
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Q/DQ stays plain arithmetic, so that no result depends on this CPU's INT8 kernels.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Sessions take turns with PyTorch and numpy, and a spinning thread would hold a core against them.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._names = [output.name for output in proto.graph.output]
        try:
            self._session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower base.
            raise DeploykitError(
                f"ONNX Runtime cannot load the graph: {error}",
                "Only standard ONNX operators can be checked. Replace the one named, or upgrade onnxruntime.",
            ) from error

    def __call__(self, feeds: Tensors) -> Tensors:
        try:
            return dict(zip(self._names, self._session.run(None, feeds), strict=True))
        except Exception as error:
            shapes = ", ".join(str(list(feed.shape)) for feed in feeds.values())
            raise DeploykitError(
                f"The graph does not run on an input of shape {shapes}: {error}",
                "Choose an --imgsz and --batch that the model accepts. --dynamic needs a forward with no fixed sizes.",
            ) from error


def annotate_shapes(model: ir.Model, feeds: Tensors) -> None:
    """Gives every tensor the shape that it has for `feeds`, by running the graph where inference falls short."""
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs if value.name)]
    unknown = [value for value in values if value.shape is None or not value.shape.is_static()]
    if not unknown:
        return
    seen = feeds | Session(model, (name_of(value) for value in unknown if value.producer()), optimise=False)(feeds)
    for value in unknown:
        measured = seen[name_of(value)]
        if hasattr(measured, "shape"):  # A sequence has none.
            value.meta[MEASURED_SHAPE] = measured.shape
            value.dtype = ir.DataType.from_numpy(measured.dtype)
