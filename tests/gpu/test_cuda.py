"""The real CUDA layer: memory, the stream, graph capture and threads. It needs a GPU and nvcc, but no TensorRT.

In TensorRT's place, a stand-in launches one real GPU kernel on the stream that it is handed.
"""

import shutil
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from stand_ins import TensorRT

from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.signature import TensorSpec
from deploykit.targets.options import EngineOptions
from deploykit.targets.tensorrt import cuda
from deploykit.targets.tensorrt.builder import build_engine
from deploykit.targets.tensorrt.request import Request
from deploykit.targets.tensorrt.runtime import EngineRuntime

pytestmark = pytest.mark.gpu
GRAPH = '<ir_version: 8, opset_import: ["": 17]> g (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Add(x, x) }'
SOURCE = """extern "C" __global__ void twice(float *x, float *y, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = 2 * x[i];
}"""


class DoublingGpu:
    """Takes the place of the stand-in for CUDA, and doubles `x` into `y` on the real GPU."""

    def __init__(self):
        self.launches = 0
        self.is_capturable = True
        self.context = cuda.Context()
        self.api = self.context.driver
        nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "twice.cu").write_text(SOURCE)
            subprocess.run([nvcc, "-arch=native", "--cubin", "twice.cu"], cwd=folder, check=True)
            code = Path(folder, "twice.cubin").read_bytes()
        with self.context.current():
            _, self.module = self.api.cuModuleLoadData(code)
            _, self.function = self.api.cuModuleGetFunction(self.module, b"twice")

    def launch(self, stream, inputs, outputs, compute):
        self.launches += 1
        if not self.is_capturable:
            # A loop or a plugin waits for the stream like this, which fails during a capture.
            (status,) = self.api.cuStreamSynchronize(stream)
            if status:
                return False
        arguments = [
            np.array([inputs["x"].address], np.uint64),
            np.array([outputs["y"].address], np.uint64),
            np.array([np.prod(inputs["x"].shape)], np.int32),
        ]
        pointers = np.array([argument.ctypes.data for argument in arguments], np.uint64)
        grid = (64, 1, 1)
        block = (256, 1, 1)
        (status,) = self.api.cuLaunchKernel(self.function, *grid, *block, 0, stream, pointers.ctypes.data, 0)
        return not status


def loaded(gpu):
    trt = TensorRT("10.3.0", gpu).trt
    spec = TensorSpec(name="x", shape=(2, 3, 320, 320), dynamic_axes=(0, 2, 3))
    request = Request(Precision.FP32, pins=None, inputs=[spec])
    onnx_bytes = onnx.parser.parse_model(GRAPH).SerializeToString()
    return EngineRuntime(trt, build_engine(trt, onnx_bytes, request, EngineOptions()).content)


@pytest.fixture
def gpu():
    return DoublingGpu()


def assert_doubles(runtime, seed, shape=(1, 3, 320, 320)):
    values = np.random.default_rng(seed).random(shape, np.float32)
    np.testing.assert_array_equal(runtime({"x": values})["y"], 2 * values)


def free_memory(gpu):
    with gpu.context.current():
        return gpu.api.cuMemGetInfo()[1]


def test_a_graph_is_captured_once_for_each_shape_and_replayed(gpu):
    runtime = loaded(gpu)
    for shape in ((1, 3, 320, 320), (2, 3, 640, 640), (1, 3, 32, 64)):
        for seed in range(10):
            assert_doubles(runtime, seed, shape)
    assert gpu.launches == 3 * 2  # At each shape, there is one first run and one capture.


def test_work_that_cannot_be_captured_runs_all_the_same(gpu):
    gpu.is_capturable = False
    runtime = loaded(gpu)
    for seed in range(10):
        assert_doubles(runtime, seed)
    assert gpu.launches == 10 + 1  # The capture is tried only once.


def test_threads_load_run_and_close(gpu):
    with ThreadPoolExecutor(8) as pool:
        runtimes = list(pool.map(loaded, [gpu] * 2))
        shapes = [(1, 3, 64, 64)] * 50 + [(2, 3, 96, 32)] * 7
        list(pool.map(lambda seed: assert_doubles(runtimes[seed % 2], seed, shapes[seed % len(shapes)]), range(1000)))
        list(pool.map(EngineRuntime.close, runtimes))
    with pytest.raises(DeploykitError, match="closed"):
        assert_doubles(runtimes[0], 0)


def test_inputs_are_read_from_pinned_memory_that_outlives_the_engine(gpu):
    runtime = loaded(gpu)
    inputs = [runtime.empty_input((1, 3, 64, 64), np.float32) for _ in range(20)]  # The last few are not pinned.
    with gpu.context.current():
        statuses = [gpu.api.cuMemHostGetFlags(values.ctypes.data)[0] for values in (inputs[0], inputs[-1])]
    assert [bool(status) for status in statuses] == [False, True]
    for number, values in enumerate(inputs):
        values.fill(number)
        assert (runtime({"x": values})["y"] == 2 * number).all()
    runtime.close()
    assert [values.mean() for values in inputs] == list(range(20))


def test_memory_is_flat_over_many_frames_and_is_given_back(gpu):
    feeds = {"x": np.ones((1, 3, 64, 64), np.float32)}

    def serve(frames):
        runtime = loaded(gpu)
        for _ in range(frames):
            runtime(feeds)
        return runtime

    serve(3).close()
    before = free_memory(gpu)
    for _ in range(20):
        serve(3).close()
    serve(10_000)  # This one is closed by being dropped.
    assert before - free_memory(gpu) < 8 * 2**20  # One set of buffers is 20 MB.


def test_a_program_that_never_closes_exits_cleanly():
    script = """
        import threading, test_cuda as t
        runtime = t.loaded(t.DoublingGpu())
        thread = threading.Thread(target=lambda: [t.assert_doubles(runtime, seed) for seed in range(5)])
        thread.start()
        thread.join()
    """
    paths = f"import sys; sys.path[:0] = {[str(Path(__file__).parent), *sys.path]!r}\n"
    done = subprocess.run([sys.executable, "-c", paths + textwrap.dedent(script)], capture_output=True, text=True)
    assert done.stderr == ""
    assert done.returncode == 0
