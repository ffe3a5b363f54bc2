"""Loads a graph on each of ONNX Runtime's providers."""

from typing import Any

import onnx
import onnx_ir as ir

from deploykit.core.cache import cache_folder
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runtime
from deploykit.onnxkit.files import to_proto
from deploykit.onnxkit.session import CUDA, EXACT_CUDA, OrtRuntime, library, session_options
from deploykit.targets.options import Provider

_TENSORRT = "TensorrtExecutionProvider"


def on_cpu(model: ir.Model, threads: int | None) -> Runtime:
    return OrtRuntime(to_proto(model), session_options(threads))


def int8_convolutions(model: ir.Model, feeds: Tensors) -> int:
    """Returns how many convolutions run in INT8, by the runtime's own profile."""
    events = OrtRuntime(to_proto(model), session_options(1)).profile(feeds, runs=1)
    return sum(event["args"].get("op_name") == "QLinearConv" for event in events)


class IoBindingRuntime(OrtRuntime):
    """Runs with I/O binding: the inputs go to the device before the run, and the outputs stay there until after it."""

    def __init__(self, proto: onnx.ModelProto, providers: list[Any], device: str) -> None:
        options = session_options(None)
        # Otherwise it fuses Q/DQ into operators that only the CPU has, and that take no FP16 scales.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        super().__init__(proto, options, providers)
        self.session.disable_fallback()  # Otherwise a failed run is tried again on the CPU.
        self._device = device

    def _run(self, feeds: Tensors) -> Any:
        binding = self.session.io_binding()
        for name, values in feeds.items():
            binding.bind_cpu_input(name, values)
        for name in self._names:
            binding.bind_output(name, self._device)
        self.session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def on_gpu(model: ir.Model, provider: Provider) -> Runtime:
    """Loads a strongly typed graph on a GPU provider, and raises rather than fall back to the CPU.

    TensorRT's provider gets no precision flags, so it builds the graph with the types that the graph states.
    """
    wanted = _TENSORRT if provider is Provider.TENSORRT else CUDA
    if wanted not in library().get_available_providers():
        raise _would_run_on_cpu(f"was built without {wanted}")
    providers: list[Any] = [EXACT_CUDA]
    if provider is Provider.TENSORRT:
        # Only timings are cached. Its engine cache goes by the graph's names alone, and could serve old weights.
        settings = {"trt_timing_cache_enable": True, "trt_timing_cache_path": str(cache_folder())}
        providers.insert(0, (wanted, settings))
    runtime = IoBindingRuntime(to_proto(model), providers, "cuda")
    # A provider that cannot start is dropped with no more than a line in the log.
    if runtime.session.get_providers()[0] != wanted:
        raise _would_run_on_cpu(f"cannot start {wanted}")
    return runtime


def _would_run_on_cpu(problem: str) -> DeploykitError:
    return DeploykitError(
        f"ONNX Runtime {problem}, and would run on the CPU.",
        "Install the onnxruntime-gpu that matches this CUDA, and no other onnxruntime; or use --provider cpu.",
    )
