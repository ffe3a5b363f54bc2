"""Finds TensorRT's Python module, and tells what it can read."""

import importlib
import importlib.util
from types import ModuleType

from deploykit.core.errors import DeploykitError
from deploykit.core.target import Dialect

_RTX = ("tensorrt_rtx", "tensorrt_rtx_bindings")  # The second is all there is when the wheels come without CUDA.
_INSTALL = (
    "On a Jetson, install python3-libnvinfer and make the virtual environment with --system-site-packages. "
    "With no GPU, --compute-capability 8.6 builds with TensorRT-RTX."
)
_INSTALL_RTX = "Run `pip install --no-deps tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings`."


def is_installed() -> bool:
    return importlib.util.find_spec("tensorrt") is not None


def load(*, rtx: bool) -> ModuleType:
    name = next((name for name in _RTX if importlib.util.find_spec(name)), _RTX[0]) if rtx else "tensorrt"
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        product, remedy = ("TensorRT-RTX", _INSTALL_RTX) if rtx else ("TensorRT", _INSTALL)
        raise DeploykitError(f"{product} cannot be imported: {error}.", remedy) from error


def version(trt: ModuleType) -> str:
    return f"{'TensorRT-RTX' if trt.__name__ in _RTX else 'TensorRT'} {trt.__version__}"


def dialects(trt: ModuleType) -> set[Dialect]:
    weak = hasattr(trt.BuilderFlag, "FP16")
    strong = not weak or hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
    return {dialect for dialect, read in ((Dialect.WEAK, weak), (Dialect.STRONG, strong)) if read}
