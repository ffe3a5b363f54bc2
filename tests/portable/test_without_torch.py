"""What a Jetson does. `make test-portable` runs this on Python 3.10 with numpy 1.26, and no PyTorch installed."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
IMAGES = HERE.parent.parent / "calibration" / "demo" / "images" / "val"
VERDICTS = {
    "format1": "simulated on the CPU",
    "format2": "verified on ONNX Runtime",
    "format3": "simulated on the CPU",
    "format4": "simulated on the CPU",
    "format5": "simulated on the CPU",  # It is pruned.
    "format6": "simulated on the CPU",  # The user's own metric judged it.
    "format7": "simulated on the CPU",  # It takes frames of 160x160, in a batch of any size.
}
# `-I` keeps the checkout off the path. Importing PyTorch fails, even where it is installed.
MAIN = "import sys; sys.modules['torch'] = None; from deploykit.cli import main; main()"


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-I", "-c", MAIN, *map(str, arguments), "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.fixture(params=VERDICTS)
def released(request, tmp_path):
    """A bundle as each released format wrote it. These files must never be written again."""
    return shutil.copytree(HERE / "bundles" / request.param, tmp_path / request.param)


def test_a_released_bundle_still_passes_its_check(released):
    parity = run("check", released)["parity"]
    assert (parity["verdict"], parity["precision"]) == (VERDICTS[released.name], "int8")


@pytest.mark.parametrize("released", ["format1", "format3", "format4", "format5", "format6", "format7"], indirect=True)
def test_a_released_bundle_still_builds(released):
    pytest.importorskip("tensorrt_rtx_bindings")
    assert run("build", released, "--compute-capability", "8.6")["verdict"] == "built, not run"


@pytest.mark.parametrize("released", ["format1", "format4"], indirect=True)
def test_an_onnx_file_exports_to_int8(released, tmp_path):
    options = ("--precision", "int8", "--task", "classify", "--mean", "0.5", "--data", IMAGES)
    result = run("export", released / "float.onnx", *options, "-o", tmp_path / "again")
    assert result["int8_share"] > 0.8
    assert run("check", released / "float.onnx", tmp_path / "again")["parity"]["passed"]


def test_a_copied_bundle_predicts_and_is_timed(released, tmp_path):
    assert run("predict", released, IMAGES / "000.jpg", "-o", tmp_path / "found")["images"] == 1
    assert json.loads((tmp_path / "found" / "predictions.json").read_text())[0]["classes"]
    assert run("bench", released, "--seconds", 0.1)["speed"]["images_per_second"] > 0


def test_doctor_finds_the_machine_ready():
    assert run("doctor")["passed"]


def test_every_file_of_the_package_is_installed():
    source, installed = HERE.parent.parent / "deploykit", Path(importlib.util.find_spec("deploykit").origin).parent
    files = {path.relative_to(source) for path in source.rglob("*.*") if path.suffix != ".pyc"}
    assert Path("py.typed") in files
    assert [file for file in files if not (installed / file).exists()] == []
