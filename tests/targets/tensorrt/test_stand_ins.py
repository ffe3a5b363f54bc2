"""The stand-ins are the oracle of `test_build.py`, so they are held to numpy and to the real bindings here."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from stand_ins import Cuda
from stand_ins.network import Network

WEAKLY_TYPED = """<ir_version: 9, opset_import: ["": 19]> square (float[3] x) => (float[3] y) {
    [square] y = Mul(x, x)
}"""
STRONGLY_TYPED = """<ir_version: 9, opset_import: ["": 19]> square (float[3] x) => (float[3] y) {
    half_x = Cast<to = 10>(x)
    [square] half_y = Mul(half_x, half_x)
    y = Cast<to = 1>(half_y)
}"""
VALUES = np.float32([0.1, 1.0004, 300])  # In FP16, the second rounds to 1, and the square of the third overflows.


@pytest.mark.parametrize(
    ("text", "settings", "dtype"),
    [
        (WEAKLY_TYPED, {}, np.float32),
        (WEAKLY_TYPED, {"fp16_flag": True}, np.float16),
        (WEAKLY_TYPED, {"fp16_flag": True, "kept_in_fp32": ["square"]}, np.float32),
        (STRONGLY_TYPED, {}, np.float16),
    ],
    ids=["no flag", "FP16 flag", "pinned", "strongly typed"],
)
def test_a_stand_in_engine_rounds_and_overflows_as_numpy_does(text, settings, dtype):
    network = Network(onnx.parser.parse_model(text), **settings)
    (squares,) = network.session().run(None, {"x": VALUES})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(squares, np.square(VALUES.astype(dtype)))


def test_the_stand_ins_import_nothing_of_deploykit():
    script = "import sys, stand_ins; assert 'deploykit' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_the_stand_in_for_cuda_bindings_has_only_its_real_names():
    real = pytest.importorskip("cuda.bindings.driver")
    stand_in = Cuda().modules["cuda.bindings.driver"]
    assert [name for name in vars(stand_in) if not hasattr(real, name)] == []
    assert vars(stand_in.CUstreamCaptureMode).keys() <= set(dir(real.CUstreamCaptureMode))
