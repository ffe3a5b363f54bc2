"""`doctor` is what a user runs when a package is broken, so it must not need that package itself."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from conftest import run
from stand_ins import install

from deploykit.targets import jetson


def break_module(name, code):
    Path("broken").mkdir()
    Path("broken", f"{name}.py").write_text(code)
    return str(Path("broken").resolve())


def findings():
    return {finding["topic"]: finding for finding in json.loads(run("doctor", "--json").stdout)["findings"]}


@pytest.mark.parametrize(("broken", "code"), [("onnxruntime", "import os; os.abort()"), ("cv2", "raise ImportError")])
def test_it_names_a_package_that_cannot_be_imported(broken, code):
    environment = os.environ | {"PYTHONPATH": break_module(broken, code)}
    done = subprocess.run([sys.executable, "-m", "deploykit", "doctor", "--json"], capture_output=True, env=environment)
    assert done.returncode == 2
    assert [finding["topic"] for finding in json.loads(done.stdout)["findings"] if finding["blocks"]] == [broken]


def test_on_a_board_with_cores_turned_off_it_says_why_onnx_runtime_aborts(monkeypatch):
    install(monkeypatch, "10.3.0")
    monkeypatch.setenv("PYTHONPATH", break_module("onnxruntime", "import os; os.abort()"))
    monkeypatch.setattr(jetson, "CPU_FOLDER", Path())
    Path("present").write_text("0-11\n")
    Path("online").write_text("0-7\n")
    finding = findings()["onnxruntime"]
    assert "cores are turned off" in finding["fix"]
    assert not finding["blocks"]


def test_a_missing_dla_compiler_is_named(monkeypatch):
    install(monkeypatch, "10.3.0")
    monkeypatch.delitem(sys.modules, "tensorrt")
    monkeypatch.syspath_prepend(break_module("tensorrt", "raise ImportError('libnvdla_compiler.so: cannot open')"))
    assert "nvidia-l4t-dla-compiler" in findings()["TensorRT"]["fix"]


@pytest.mark.parametrize(("free_gib", "blocks"), [(1, True), (3, False)])
def test_swap_does_not_count_as_memory(monkeypatch, free_gib, blocks):
    install(monkeypatch, "10.3.0")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gib * 2**30))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=4 * 2**30))
    assert findings()["Memory"]["blocks"] == blocks


@pytest.mark.parametrize(
    ("release", "kernel", "target"),
    [
        ("# R35 (release), REVISION: 4.1", "", "jetpack5"),
        ("# R36 (release), REVISION: 3.0", "", "jetpack6.0"),
        ("# R36 (release), REVISION: 4.3", "", "jetpack6"),
        ("# R39 (release), REVISION: 2.0", "", "jetpack7"),
        ("# R32 (release), REVISION: 7.1", "4.9.253-tegra", None),
        ("", "5.15.136-tegra", "jetpack6.0"),
        ("", "5.15.148-rt-tegra", "jetpack6"),
        ("", "6.8.12-tegra", "jetpack7"),
        ("", "6.8.0-45-generic", None),
    ],
)
def test_a_board_is_known_by_its_release_or_in_a_container_by_its_kernel(monkeypatch, release, kernel, target):
    Path("release").write_text(release)
    monkeypatch.setattr(jetson, "RELEASE_FILE", Path("release"))
    monkeypatch.setattr(platform, "release", lambda: kernel)
    assert jetson.board_target() == target
