"""Checks the machine, and gives the fix for each problem. It imports only what it examines, which may be broken."""

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator

import psutil

from deploykit.core.errors import DeploykitError
from deploykit.core.optional import imported
from deploykit.targets import jetson
from deploykit.targets.results import HealthCheck
from deploykit.targets.tensorrt import cuda, library
from deploykit.targets.tensorrt.log import listening

# A builder that runs out of memory is killed with no message. The limit is set by judgement: a higher one would refuse
# small boards that can build.
_LEAST_FREE_GIB = 1.5
_INSTALL_ONNXRUNTIME = "Run `pip install onnxruntime`, or on a Jetson install NVIDIA's onnxruntime-gpu."
_TURN_CORES_ON = (
    "It aborts while CPU cores are turned off. Choose a power mode that has all of them, with `sudo nvpmodel -m N`. "
    "Building and running an engine work without it."
)
_INSTALL_OPENCV = (
    "Run `pip install opencv-python-headless`. A Jetson's own OpenCV needs --system-site-packages and numpy<2."
)
_OPTIONAL = {
    "torch": "To export a checkpoint here, run `pip install torch`.",
    "openvino": "For --target openvino, run `pip install openvino`.",
    "ncnn": "For --target ncnn, run `pip install ncnn pnnx`.",
}


def examine_machine() -> tuple[HealthCheck, ...]:
    return (*_package_checks(), *_gpu_checks(), *_board_checks())


def _check_by_trying(topic: str, examine: Callable[[], str], *, blocks: bool = True) -> HealthCheck:
    """Returns a check whose state is what `examine` returns, or else the cause and remedy of what it raises."""
    try:
        return HealthCheck(topic=topic, state=examine())
    except DeploykitError as error:
        return HealthCheck(topic=topic, state=error.cause, fix=error.remedy, blocks=blocks)


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _onnxruntime_state() -> str:
    """It is imported in another process, since that import can abort."""
    script = "import onnxruntime; print(onnxruntime.__version__)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode == 0:
        return done.stdout.strip()
    reason = (done.stderr.strip() or f"exit code {done.returncode}").splitlines()[-1]
    has_aborted = done.returncode < 0 and jetson.board() and jetson.has_cores_turned_off()
    fix = _TURN_CORES_ON if has_aborted else _INSTALL_ONNXRUNTIME
    raise DeploykitError(f"onnxruntime cannot be imported: {reason}.", fix)


def _opencv_state() -> str:
    cv2 = imported("cv2", _INSTALL_OPENCV)
    has_gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    return f"{cv2.__version__}, {'with' if has_gstreamer else 'without'} GStreamer"


def _package_checks() -> Iterator[HealthCheck]:
    yield HealthCheck(topic="Python", state=f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _check_by_trying("onnxruntime", _onnxruntime_state, blocks=jetson.board() is None)
    yield _check_by_trying("cv2", _opencv_state)
    if _installed_version("onnxruntime") and _installed_version("onnxruntime-gpu"):
        yield HealthCheck(
            topic="onnxruntime",
            state="onnxruntime and onnxruntime-gpu overwrite each other.",
            fix="Uninstall both, and install onnxruntime-gpu alone.",
            blocks=True,
        )
    for name, fix in _OPTIONAL.items():
        if version := _installed_version(name):
            yield HealthCheck(topic=name, state=version)
        else:
            yield HealthCheck(topic=name, state="not installed", fix=fix)


def _gpu_checks() -> Iterator[HealthCheck]:
    if not jetson.has_gpu():
        fix = "Build engines on the device. If there is a GPU here, install its driver, or give Docker --gpus all."
        yield HealthCheck(topic="GPU", state="none", fix=fix)
        return
    # A workstation with a GPU may only ever export, so these problems block on a board alone.
    on_board = jetson.board() is not None
    yield _check_by_trying("GPU", cuda.gpu_name, blocks=on_board)
    yield _check_by_trying("TensorRT", _tensorrt_state, blocks=on_board)


def _tensorrt_state() -> str:
    trt = library.load(rtx=False)
    with listening(trt) as log:
        builder = log.start(trt.Builder)
    return f"{trt.__version__}, with {builder.num_DLA_cores} DLA cores"


def _board_checks() -> Iterator[HealthCheck]:
    if board := jetson.board():
        yield HealthCheck(topic="Board", state=board)
        yield _power_mode_check()
        yield _memory_check()


def _power_mode_check() -> HealthCheck:
    mode = jetson.power_mode() or "unknown"
    if "MAXN" in mode:
        return HealthCheck(topic="Power mode", state=mode)
    fix = (
        "For full speed, choose a MAXN mode with `sudo nvpmodel -m N` before you build, then run `sudo jetson_clocks`."
    )
    return HealthCheck(topic="Power mode", state=mode, fix=fix)


def _memory_check() -> HealthCheck:
    """Swap does not count, since the GPU's memory cannot be swapped out."""
    free_gib = psutil.virtual_memory().available / 2**30
    state = f"{free_gib:.1f} GiB free"
    if free_gib >= _LEAST_FREE_GIB:
        return HealthCheck(topic="Memory", state=state)
    fix = "Close programs, or leave the desktop with `sudo init 3`."
    return HealthCheck(topic="Memory", state=state, fix=fix, blocks=True)
