"""Runs a graph on ONNX Runtime."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.optional import imported
from deploykit.core.parallel import CORES, POOLED_THREADS
from deploykit.core.record import Tensors
from deploykit.core.runtime import LayerTime, Runtime
from deploykit.onnxkit.files import to_proto

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
EXACT_CUDA = (CUDA, {"use_tf32": "0"})  # TF32 has only FP16's ten bits of mantissa, and is on by default.
_LOG_FATAL_ONLY = 4
_NODE_EVENT = "_kernel_time"  # In a profile, the event for one run of a node has its name and then this.
_REFORMATS = ("ReorderInput", "ReorderOutput")


def library() -> ModuleType:
    """Imports ONNX Runtime, which nothing may do before it needs a session.

    Its import aborts the process on a Jetson whose power mode has turned cores off (microsoft/onnxruntime#24221), and
    running an engine has no use for it.
    """
    return imported("onnxruntime", "Run `deploykit doctor`.")


def session_options(threads: int | None) -> Any:
    """Returns the options of a quiet session. With no `threads`, ONNX Runtime chooses their number."""
    options = library().SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    # A spinning thread would hold a core against the work between two runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def add_outputs(proto: onnx.ModelProto, names: Iterable[str]) -> None:
    """Makes these tensors outputs of the model, unless they are already."""
    outputs = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in outputs)


class OrtRuntime(Runtime):
    """An ONNX Runtime session that reports its failures as errors with a remedy."""

    product = "ONNX Runtime"

    def __init__(self, proto: onnx.ModelProto, options: Any, providers: Sequence[Any] = (CPU,)) -> None:
        self._names = [output.name for output in proto.graph.output]
        self._open = partial(library().InferenceSession, proto.SerializeToString(), providers=providers)
        try:
            self.session = self._open(options)
        except Exception as error:  # Its errors share no narrower base.
            raise DeploykitError(
                f"ONNX Runtime cannot load the graph: {error}",
                "Only standard ONNX operators can be checked. Replace the one named, or upgrade onnxruntime.",
            ) from error
        self.name = f"ONNX Runtime {library().__version__}, {self.session.get_providers()[0]}"

    def __call__(self, feeds: Tensors, /) -> Tensors:
        try:
            return dict(zip(self._names, self._run(feeds), strict=True))
        except Exception as error:
            shapes = ", ".join(str(list(feed.shape)) for feed in feeds.values())
            raise DeploykitError(
                f"The graph does not run on an input of shape {shapes}: {error}",
                "Choose an --imgsz and --batch that the model accepts. --dynamic needs a forward with no fixed sizes.",
            ) from error

    def _run(self, feeds: Tensors) -> Any:
        return self.session.run(None, feeds)

    def profile(self, feeds: Tensors, runs: int) -> list[dict[str, Any]]:
        """Returns the profiler's event for each node in each run. Only a new session can have a profiler."""
        with tempfile.TemporaryDirectory() as folder:
            options = self.session.get_session_options()
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder, "profile"))
            try:
                session = self._open(options)
            finally:
                options.enable_profiling = False
            for _ in range(runs):
                session.run(None, feeds)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return [event for event in events if event["name"].endswith(_NODE_EVENT)]

    def layer_times(self, feeds: Tensors, runs: int) -> list[LayerTime]:
        microseconds = defaultdict(list)
        for event in self.profile(feeds, runs):
            name = event["name"].removesuffix(_NODE_EVENT)
            microseconds[name, event["args"].get("op_name") in _REFORMATS].append(event["dur"])
        return [
            LayerTime((name,), statistics.median(own) / 1e3, is_reformat)
            for (name, is_reformat), own in microseconds.items()
        ]


class Session(OrtRuntime):
    """Runs a graph with Q/DQ as plain float arithmetic. `taps` names inner tensors to return beside the outputs.

    A `pooled` session takes one worker's share of the cores, for use under `ordered_map`. An `accelerated` one runs on
    the GPU where ONNX Runtime can use one; it is for statistics, which a last digit does not change.
    """

    def __init__(
        self,
        model: ir.Model,
        taps: Iterable[str] = (),
        *,
        optimize: bool = True,
        pooled: bool = False,
        threads: int | None = None,
        accelerated: bool = False,
    ) -> None:
        proto = to_proto(model)
        add_outputs(proto, taps)
        options = session_options(POOLED_THREADS if pooled else threads or CORES)
        if not optimize:
            options.graph_optimization_level = library().GraphOptimizationLevel.ORT_DISABLE_ALL
        # Q/DQ nodes are not fused, so that no result depends on this CPU's INT8 instructions.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        on_gpu = accelerated and CUDA in library().get_available_providers()
        super().__init__(proto, options, [EXACT_CUDA, CPU] if on_gpu else [CPU])
