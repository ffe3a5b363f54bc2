"""The real cuda-bindings, over a stand-in for the driver. `make test-portable` runs this with JetPack 6's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent.parent


class Doubling:
    """Takes the place of the GPU under the stand-in for TensorRT."""

    def launch(self, stream, inputs, outputs, compute):
        outputs["y"].as_array()[...] = 2 * inputs["x"].as_array()
        return True


def run_an_engine():
    import ctypes

    import numpy as np
    import onnx.parser
    from stand_ins import TensorRT

    from deploykit import DeploykitError
    from deploykit.core.choices import Precision
    from deploykit.targets.options import EngineOptions
    from deploykit.targets.tensorrt import cuda
    from deploykit.targets.tensorrt.builder import build_engine
    from deploykit.targets.tensorrt.request import Request
    from deploykit.targets.tensorrt.runtime import EngineRuntime

    trt = TensorRT("10.3.0", Doubling()).trt
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { [twice] y = Add(x, x) }'
    onnx_bytes = onnx.parser.parse_model(text).SerializeToString()
    runtime = EngineRuntime(
        trt, build_engine(trt, onnx_bytes, Request(Precision.FP32, None, []), EngineOptions()).content
    )
    assert runtime.name.endswith("Orin (SM 8.7, 4 multiprocessors)")
    pinned = runtime.empty_input((4,), np.float32)
    pinned[:] = 1, 2, 3, 4
    assert runtime({"x": pinned})["y"].tolist() == [2, 4, 6, 8]
    assert runtime({"x": np.float32([5, 6, 7, 8])})["y"].tolist() == [10, 12, 14, 16]
    assert ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "graph_launches").value == 1
    runtime.close()
    with pytest.raises(DeploykitError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        cuda.Stream(cuda.Context()).allocate(2**62)


def test_every_call_is_one_that_the_bindings_accept(tmp_path):
    pytest.importorskip("cuda.bindings")
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["gcc", TESTS / "stand_ins" / "libcuda.c", *library], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(TESTS)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    run_an_engine()
