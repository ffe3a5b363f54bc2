"""The targets that build a TensorRT engine: a workstation's TensorRT, and that of each JetPack."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import ModuleType

import onnx_ir as ir

from deploykit.core.atomic import replace_file
from deploykit.core.cache import cache_folder
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.runtime import Runtime
from deploykit.core.signature import Signature
from deploykit.onnxkit import files, metadata
from deploykit.onnxkit.audit import is_int8
from deploykit.onnxkit.files import MODEL_FILE
from deploykit.onnxkit.int8_paths import fused_with
from deploykit.onnxkit.lowering import Dialect
from deploykit.onnxkit.nodes import attribute, is_depthwise, made_by, operands, shape_of
from deploykit.onnxkit.provenance import label
from deploykit.targets import jetson
from deploykit.targets.base import ConvertedFiles, StoredModel, quoted
from deploykit.targets.costs import Roofline
from deploykit.targets.device import OPSETS, BuildJob, CannotRunError, DeviceTarget
from deploykit.targets.engines import EngineOrigin, SerializedEngine, write_engine
from deploykit.targets.options import EngineOptions, TritonBackend
from deploykit.targets.results import EngineAudit
from deploykit.targets.tensorrt import cuda, dla, library, operators, qdq
from deploykit.targets.tensorrt.audit import audit_layers
from deploykit.targets.tensorrt.builder import build_engine
from deploykit.targets.tensorrt.engine import LoadedEngine
from deploykit.targets.tensorrt.request import Request
from deploykit.targets.tensorrt.runtime import EngineRuntime

# These model an Orin Nano in FP16. They are derated from its data sheet, and adjusted against the GPU kernels in
# TensorRT-RTX's engines. No board has been timed against them.
_ORIN = Roofline(
    launch=5,
    dense_rate=2e6,
    grouped_rate=5e5,
    depthwise_rate=1.5e5,
    bandwidth=2.2e4,
    busy_outputs=8192,
    softmax_row=0.002,
    alignment=8,
    slice_passes=1,
    adds_after_activation=True,
    fuses_concat=True,
)

ULTRALYTICS_ENGINE = "model.ultralytics.engine"
TRTEXEC_SCRIPT = "trtexec.sh"
_INT8_GROUP_MULTIPLE = 4  # See `IConvolutionLayer::setNbGroups` in NvInfer.h.
# Ultralytics' form of an engine is the length of some JSON in this many bytes, the JSON, and then the engine.
_LENGTH_BYTES = 4


class TensorRT(DeviceTarget):
    """TensorRT 10 and later on any NVIDIA GPU, with a strongly typed graph."""

    name = "tensorrt"
    dialect = Dialect.STRONG
    opset = OPSETS[dialect]
    precisions = (Precision.FP16, Precision.INT8, Precision.FP32)
    cost = _ORIN
    operators = operators.SINCE_8_6
    triton_backend = TritonBackend.TENSORRT
    absent_device_note = (
        "There is no NVIDIA GPU here, so ONNX Runtime simulates the engine on the CPU. Its speed is not the device's."
    )

    # Constraints

    def why_unsupported(self, node: ir.Node) -> str | None:
        return super().why_unsupported(node) or operators.unsupported_form(node)

    def require_graph(self, graph: ir.Graph) -> None:
        super().require_graph(graph)
        qdq.require_symmetric(graph)

    def why_not_int8(self, conv: ir.Node) -> str | None:
        if made_by(operands(conv)[0], "Pad"):
            return "TensorRT allows no Q/DQ between a Pad and its convolution"
        groups = attribute(conv, "group", 1)
        if groups > 1 and not is_depthwise(conv):
            outputs, inputs_per_group = shape_of(operands(conv)[1])[:2]
            if inputs_per_group % _INT8_GROUP_MULTIPLE or outputs // groups % _INT8_GROUP_MULTIPLE:
                return f"TensorRT's INT8 groups have a multiple of {_INT8_GROUP_MULTIPLE} channels"
        return None

    def qdq_violations(self, graph: ir.Graph) -> list[str]:
        return qdq.violations(graph, self.why_not_int8)

    def accelerator_fallbacks(self, graph: ir.Graph) -> dict[str, list[str]]:
        return dla.fallbacks(graph)

    def convert(self, model: ir.Model, signature: Signature | None) -> ConvertedFiles:
        if signature is None:
            return {}
        request = Request.for_model(model, signature.inputs, signature.stride)
        return {TRTEXEC_SCRIPT: request.trtexec_script(MODEL_FILE, self.engine_file).encode()}

    # Building

    def has_device(self) -> bool:
        return jetson.has_gpu()

    def can_build_here(self) -> bool:
        return library.is_installed() and self.has_device()

    def require_buildable(self, signature: Signature, options: EngineOptions, *, must_run: bool) -> None:
        if options.ultralytics and not metadata.suits_ultralytics(signature):
            raise DeploykitError(
                "Ultralytics runs only its own tasks, and not with --raw-input or --top-k.", "Drop --ultralytics."
            )
        if must_run:
            cuda.Context()  # This raises if cuda-bindings or the GPU is missing.

    def builder_dialects(self, options: EngineOptions) -> Collection[Dialect]:
        return library.dialects(_library_for(options))

    def origin_here(self, options: EngineOptions) -> EngineOrigin:
        builder = library.product_version(_library_for(options))
        if options.is_for_this_device:
            gpu = cuda.gpu_name() if cuda.is_installed() else None
        else:
            gpu = f"compute capability {options.compute_capability}"
        return EngineOrigin(builder=builder, device=gpu, dla=options.dla)

    def build(self, job: BuildJob) -> bytes:
        trt = _library_for(job.options)
        origin = self.origin_here(job.options)
        request = Request.for_model(job.model, job.inputs, job.stride)
        cache_file = _timing_cache_file(origin) if job.options.is_for_this_device else None
        timing_cache = None
        if cache_file:
            timing_cache = cache_file.read_bytes() if cache_file.is_file() else b""
        with job.progress.fractions(f"Building with {origin.builder}") as report, _minding_depthwise(trt, job.model):
            onnx_bytes = files.to_bytes(job.model)
            built = build_engine(trt, onnx_bytes, request, job.options, timing_cache, report, job.write_log)
        if built.memory_warning:
            job.note(
                "The builder was short of memory and skipped tactics, so the engine may be slower than it could be."
            )
        elif cache_file:  # The timings of a build that skipped tactics would hold later builds to its choices.
            with suppress(DeploykitError):  # With no home folder to write to, the next build is only slower.
                replace_file(cache_file, built.timing_cache)
        return built.content

    def file_to_build(self, options: EngineOptions) -> str:
        if options.compute_capability is None:
            return self.engine_file
        return f"model.rtx-sm{options.compute_capability.replace('.', '')}.engine"

    def engine_patterns(self) -> list[str]:
        return [*super().engine_patterns(), ULTRALYTICS_ENGINE, "model.rtx-sm*.engine"]

    def describe_device(self, origin: EngineOrigin) -> str:
        return ", ".join(part for part in (jetson.board(), origin.device) if part)

    def write_other_forms(
        self, folder: Path, content: bytes, origin: EngineOrigin, signature: Signature, options: EngineOptions
    ) -> None:
        if options.ultralytics:
            header = _ultralytics_header(signature, options.dla)
            write_engine(folder / ULTRALYTICS_ENGINE, content, origin, header)

    # Running

    def unwrap(self, path: Path, content: bytes) -> bytes:
        """TensorRT itself judges the rest, since each version starts its engines with other bytes."""
        return _without_ultralytics_header(content)

    def load(self, engine: SerializedEngine) -> Runtime:
        trt = library.load(rtx=False)
        try:
            return EngineRuntime(trt, engine.content, _dla_core(engine))
        except DeploykitError as error:
            if cuda.is_installed():
                raise
            raise CannotRunError(error.cause, error.remedy) from error

    def audit_engine(self, stored: StoredModel, engine: SerializedEngine) -> EngineAudit:
        with closing(LoadedEngine(library.load(rtx=False), engine.content, _dla_core(engine))) as loaded:
            layers = loaded.layers()
        return audit_layers(stored.float_model().graph, stored.plan(), layers)

    def engine_to_serve(self, folder: Path, alternative: str) -> SerializedEngine:
        if not (folder / self.engine_file).exists():
            raise DeploykitError(f"{folder} has no engine yet.", f"Run `deploykit build` on the device, {alternative}.")
        return self.read_engine(folder / self.engine_file)


class JetPack(TensorRT):
    """A Jetson's own TensorRT, with a weakly typed graph."""

    dialect = Dialect.WEAK
    opset = OPSETS[dialect]

    def can_build_here(self) -> bool:
        board = jetson.board_target()
        return library.is_installed() and board is not None and board.partition(".")[0] == self.name.partition(".")[0]


class JetPackWithTensorRT8(JetPack):
    """TensorRT 8 cannot build some INT8 depthwise convolutions: NVIDIA/Model-Optimizer#50, NVIDIA/TensorRT#4060."""

    def why_not_int8(self, conv: ir.Node) -> str | None:
        own_reason = f"{self.name} fails to build INT8 depthwise convolutions" if is_depthwise(conv) else None
        return super().why_not_int8(conv) or own_reason


class JetPack5(JetPackWithTensorRT8):
    name = "jetpack5"
    operators = operators.SINCE_8_5

    def next_step(self, folder: Path, signature: Signature) -> str:
        return f"on the device: sh {quoted(folder / TRTEXEC_SCRIPT)}"  # Its Python is too old for deploykit.


class JetPack60(JetPackWithTensorRT8):
    name = "jetpack6.0"


class JetPack6(JetPack):
    name = "jetpack6"


class JetPack7(JetPack):
    name = "jetpack7"


@contextmanager
def _minding_depthwise(trt: ModuleType, model: ir.Model) -> Iterator[None]:
    """Refuses at once what TensorRT 8 is known not to build, and gives the same remedy if a likely case fails."""
    depthwise = [node for node in model.graph if is_int8(node) and is_depthwise(node)]
    if not depthwise or not library.is_tensorrt_8(trt):
        yield
        return
    remedy = f"Export with --target {JetPack60.name}, which keeps depthwise convolutions in FP16."
    if with_add := [label(conv) for conv in depthwise if fused_with(conv).add]:
        cause = f"TensorRT 8 cannot build an INT8 depthwise convolution before an Add: {listing(with_add, 3)}."
        raise DeploykitError(cause, remedy)
    try:
        yield
    except DeploykitError as error:
        raise DeploykitError(error.cause, f"{error.remedy} Or: {remedy}") from error


def _library_for(options: EngineOptions) -> ModuleType:
    return library.load(rtx=not options.is_for_this_device)


def _timing_cache_file(origin: EngineOrigin) -> Path:
    """Returns the file of the timings that every build on one GPU with one TensorRT shares."""
    name = re.sub(r"\W+", "-", f"{origin.builder} {origin.device or jetson.board()}")
    return cache_folder() / f"{name}.timings"


def _ultralytics_header(signature: Signature, dla_core: int | None) -> bytes:
    description = metadata.for_ultralytics(signature)
    if dla_core is not None:
        description["dla"] = dla_core
    text = json.dumps(description).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _without_ultralytics_header(content: bytes) -> bytes:
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    has_header = content.startswith(b"{", _LENGTH_BYTES) and content.startswith(b"}", end - 1)
    return content[end:] if has_header else content


def _dla_core(engine: SerializedEngine) -> int | None:
    return engine.origin.dla if engine.origin else None
