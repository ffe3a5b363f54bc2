"""The options that choose a target, build its engine and choose its runtime."""

from dataclasses import dataclass

from deploykit.core.choices import Choice
from deploykit.core.errors import DeploykitError
from deploykit.core.options import ABOVE_ZERO, NOT_NEGATIVE, Number, OneOf, OptionalPath, Options, Switch, Text


class Provider(Choice):
    """ONNX Runtime's execution providers."""

    CPU = "cpu"
    CUDA = "cuda"
    TENSORRT = "tensorrt"


class TritonBackend(Choice):
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"


TARGET = Text(
    "Where the model will run, such as jetpack5, jetpack6.0, jetpack6, jetpack7, tensorrt, onnxruntime, openvino or "
    "ncnn. [default: a Jetson's own JetPack, and jetpack6 elsewhere]",
    metavar="NAME",
)
ENGINE_FILE = OptionalPath("An engine that was built from the bundle.", metavar="FILE")


@dataclass(kw_only=True)
class EngineOptions(Options):
    """How to build an engine."""

    dla: Number[int | None] = Number(
        int, NOT_NEGATIVE, "Run on this DLA core, and on the GPU for what the DLA lacks.", metavar="N"
    )
    workspace: Number[float | None] = Number(
        float, ABOVE_ZERO, "The builder's scratch memory. [default: a quarter of what is free]", metavar="GIB"
    )
    ultralytics: Switch[bool] = Switch("Also write an engine that Ultralytics' YOLO() loads.", default=False)
    compute_capability: Text = Text("Build with TensorRT-RTX for such a GPU, which need not be present.", metavar="X.Y")

    @property
    def is_for_this_device(self) -> bool:
        return self.compute_capability is None


@dataclass(kw_only=True)
class RuntimeOptions(Options):
    """What to run a bundle on. With neither an engine nor a provider, it runs on its own target."""

    engine: OptionalPath = ENGINE_FILE
    provider: OneOf[Provider | None] = OneOf(Provider, "Run model.onnx on ONNX Runtime, with this provider.")
    threads: Number[int | None] = Number(
        int, ABOVE_ZERO, "The number of threads for a runtime on the CPU. [default: its own choice]", metavar="N"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine and self.provider:
            raise DeploykitError("--engine runs on the device, and --provider on ONNX Runtime.", "Drop one of the two.")
