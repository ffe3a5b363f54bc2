"""Converts a graph for OpenVINO, and runs it."""

import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.optional import imported
from deploykit.core.record import Tensors
from deploykit.core.runtime import LayerTime, Runtime
from deploykit.onnxkit import files
from deploykit.onnxkit.nodes import name_of

# Ultralytics knows an OpenVINO model by this folder's name.
_XML = "model_openvino_model/model.xml"
_BIN = "model_openvino_model/model.bin"
_TELEMETRY = "openvino_telemetry"
# On its first inference, OpenVINO's binding initializes a C++ static and releases the GIL meanwhile. A second thread
# that arrives then waits for the static while it holds the GIL, and both hang for ever.
_FIRST_CALL = threading.Lock()


def _openvino() -> ModuleType:
    """Imports OpenVINO with its telemetry package hidden, since it would otherwise report the import to Intel."""
    hidden = _TELEMETRY not in sys.modules
    if hidden:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return imported("openvino", "Run `pip install openvino`.")
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]


@contextmanager
def _reporting_failure(action: str) -> Iterator[None]:
    """Turns any error into a `DeploykitError` which says that OpenVINO cannot do `action` to the graph."""
    try:
        yield
    except Exception as error:  # Its front ends' errors share no narrower base.
        one_line = " ".join(str(error).split())
        raise DeploykitError(
            f"OpenVINO cannot {action} the graph: {one_line}",
            "Replace the operator named, upgrade openvino, or use --target onnxruntime.",
        ) from error


def convert(model: ir.Model) -> dict[str, bytes]:
    """Returns OpenVINO's two files for this graph, by their paths in the bundle."""
    ov = _openvino()
    with tempfile.TemporaryDirectory() as folder:
        with _reporting_failure("read"):
            converted = ov.Core().read_model(files.to_bytes(model))
            # By default, it stores the weights of an FP32 model in FP16.
            ov.save_model(converted, Path(folder, "model.xml"), compress_to_fp16=False)
        return {name: Path(folder, Path(name).name).read_bytes() for name in (_XML, _BIN)}


class OpenVinoRuntime(Runtime):
    """Runs the converted files on the CPU. Each thread has an inference request of its own."""

    product = "OpenVINO"

    def __init__(self, model: ir.Model, converted: Mapping[str, bytes], threads: int | None) -> None:
        ov = _openvino()
        # By default, it computes in BF16 on recent Intel CPUs, and in FP16 on Arm.
        config = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or 0,
        }
        with _reporting_failure("load"):
            core = ov.Core()
            self._compile = partial(core.compile_model, core.read_model(converted[_XML], converted[_BIN]), "CPU")
            self.compiled = self._compile(config)
        self._config = config
        version = ov.get_version().partition("-")[0]
        self.name = f"OpenVINO {version}, CPU"
        self._inputs = [name_of(value) for value in model.graph.inputs]
        self._outputs = [name_of(value) for value in model.graph.outputs]
        self._local = threading.local()
        self._has_run = False

    def __call__(self, feeds: Tensors, /) -> Tensors:
        if not self._has_run:
            with _FIRST_CALL:
                if not self._has_run:
                    outputs = self._infer(feeds)
                    self._has_run = True
                    return outputs
        return self._infer(feeds)

    def _infer(self, feeds: Tensors) -> Tensors:
        if not hasattr(self._local, "request"):
            self._local.request = self.compiled.create_infer_request()
        with _reporting_failure("run"):
            results: Any = self._local.request.infer([feeds[name] for name in self._inputs], share_inputs=True)
        return dict(zip(self._outputs, results.values(), strict=True))

    def layer_times(self, feeds: Tensors, runs: int) -> list[LayerTime]:
        self(feeds)  # The first inference must hold `_FIRST_CALL`, and only `__call__` takes that lock.
        request = self._compile(self._config | {"PERF_COUNT": True}).create_infer_request()
        for _ in range(runs):
            request.infer([feeds[name] for name in self._inputs])
        # Each time is the mean over the runs, since OpenVINO keeps no more than that.
        return [
            LayerTime((layer.node_name,), 1e3 * layer.real_time.total_seconds(), layer.node_type == "Reorder")
            for layer in request.profiling_info
            if layer.real_time
        ]


def int8_convolutions(model: ir.Model, converted: Mapping[str, bytes], feeds: Tensors) -> int:
    """Returns how many convolutions run in INT8, by the runtime's own profile."""
    runtime = OpenVinoRuntime(model, converted, threads=1)
    runtime(feeds)
    layers = [node.get_rt_info() for node in runtime.compiled.get_runtime_model().get_ops()]
    convolutions = [layer for layer in layers if layer["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    return sum(layer["runtimePrecision"].astype(str).lower() in ("u8", "i8") for layer in convolutions)
