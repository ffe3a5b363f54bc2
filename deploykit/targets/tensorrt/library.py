"""Finds TensorRT's Python module, and tells what it can read."""

import importlib.util
from types import ModuleType

from deploykit.core.errors import DeploykitError
from deploykit.core.optional import imported
from deploykit.onnxkit.lowering import Dialect

# The second module is all there is when TensorRT-RTX's wheels are installed without CUDA.
_RTX_MODULES = ("tensorrt_rtx", "tensorrt_rtx_bindings")
_INSTALL = (
    "On a Jetson, install python3-libnvinfer and make the virtual environment with --system-site-packages. "
    "With no GPU, --compute-capability 8.6 builds with TensorRT-RTX."
)
_INSTALL_RTX = "Run `pip install --no-deps tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings`."
_INSTALL_DLA_COMPILER = (
    "TensorRT links to the DLA's compiler, even where there is no DLA. Run `sudo apt install nvidia-l4t-dla-compiler` "
    "on the board itself. A container also needs --runtime nvidia, and the image of the board's own JetPack."
)


def is_installed() -> bool:
    return importlib.util.find_spec("tensorrt") is not None


def load(*, rtx: bool) -> ModuleType:
    """Imports TensorRT, or TensorRT-RTX if `rtx` is set. It raises with the remedy if that is not installed."""
    if rtx:
        installed = (name for name in _RTX_MODULES if importlib.util.find_spec(name))
        return imported(next(installed, _RTX_MODULES[0]), _INSTALL_RTX)
    try:
        return imported("tensorrt", _INSTALL)
    except DeploykitError as error:
        if "nvdla" in error.cause:
            raise DeploykitError(error.cause, _INSTALL_DLA_COMPILER) from error
        raise


def is_tensorrt_8(trt: ModuleType) -> bool:
    return product_version(trt).startswith("TensorRT 8.")


def product_version(trt: ModuleType) -> str:
    """Returns the product's name with its version, such as "TensorRT 10.3.0"."""
    product = "TensorRT-RTX" if trt.__name__ in _RTX_MODULES else "TensorRT"
    return f"{product} {trt.__version__}"


def dialects(trt: ModuleType) -> set[Dialect]:
    """Returns the dialects that this TensorRT builds from: 8 is weakly typed, 11 is strongly typed, and 10 is both."""
    if not hasattr(trt.BuilderFlag, "FP16"):
        return {Dialect.STRONG}
    if hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
        return {Dialect.WEAK, Dialect.STRONG}
    return {Dialect.WEAK}
