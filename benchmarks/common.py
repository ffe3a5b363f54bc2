"""The shared models, the outside judge, and the table that every measurement is written to."""

import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from typer.testing import CliRunner

from deploykit.cli import app

ROOT = Path(__file__).resolve().parent.parent
ASSETS = Path(os.environ.get("DEPLOYKIT_ASSETS", ROOT.parent / "shared")).resolve()
MODELS, DATA, WORK = ASSETS / "models", ASSETS / "data", ROOT / "build" / "acceptance"
DEMO = ROOT / "examples" / "best.pt"
NO_SLOWER = 0.97
misses = []
_MEASURE = """
import pathlib, resource, subprocess, sys
code = subprocess.call(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(code)
"""


@dataclass(frozen=True)
class Model:
    file: str
    dataset: str
    loading: tuple = ()

    @property
    def name(self):
        return Path(self.file).stem

    @property
    def source(self):
        return (MODELS / self.file, *self.loading)

    @property
    def data(self):
        return ("--data", DATA / self.dataset)

    @property
    def options(self):
        """The same loading options and dataset, as the Python API takes them."""
        words = (*self.loading, *self.data)
        return {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


def _from_timm(name):
    return Model(f"{name}.pth", "cifar100", ("--arch", f"timm:{name}", "--imgsz", 128, "--resize", "stretch"))


YOLO11 = Model("yolo11n_partial.pt", "neu-det", ("--code", MODELS))
YOLO13, YOLO5 = Model("yolov13n_partial.onnx", "neu-det"), Model("yolov5n.onnx", "coco")
PFLD = Model("pfld_ghostone.pth", "faces", ("--arch", "pfld_ghostone"))
MOBILEONE, FASTERNET = _from_timm("mobileone_s0"), _from_timm("fasternet_t0")
SHARED = (YOLO11, YOLO13, YOLO5, PFLD, MOBILEONE, FASTERNET)
DEMO_MODEL = Model(str(DEMO), str(ROOT / "calibration" / "demo"))


def _is_reference(path):
    return path.parent == MODELS or path.name.endswith(".traced.onnx")


@cache
def judge():
    spec = importlib.util.spec_from_file_location("judge", ASSETS / "tools" / "judge.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    outputs = module.outputs
    # The trace is the reference of every comparison, and the slowest graph to run.
    kept = lru_cache(1)(lambda path, name: list(outputs(path, name)))
    module.outputs = lambda path, name: (kept if _is_reference(path) else outputs)(path, name)
    return module


@dataclass(frozen=True)
class Run:
    code: int
    output: str
    seconds: float = math.nan
    gigabytes: float = math.nan

    @property
    def result(self):
        return json.loads(self.output)

    @property
    def onnx(self):
        return Path(self.result["folder"], "model.onnx")


def process(*arguments, python=None):
    """Python in a process of its own, so that the time and the peak memory are what a user sees."""
    start = time.perf_counter()
    # Linux counts a parent's memory into its child's peak, so a small process stands between.
    words = list(map(str, [sys.executable, "-c", _MEASURE, WORK / "peak", python or sys.executable, *arguments]))
    with (WORK / "stderr.log").open("a") as log:
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=log, text=True)
    return Run(done.returncode, done.stdout, time.perf_counter() - start, int((WORK / "peak").read_text()) / 1e6)


def command(*arguments):
    return process("-m", "deploykit", *arguments)


@cache
def export(name, *arguments, timed=False):
    words = ["export", *map(str, arguments), "-o", str(WORK / name), "--json"]
    if timed:
        return command(*words)
    outcome = CliRunner().invoke(app, words, catch_exceptions=False)
    return Run(outcome.exit_code, outcome.stdout)


def record(what, value, *, at_least=None, at_most=None):
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}" if at_most is not None else ""
    print(f"{'MISS' if not met else 'ok' if target else '':<5}{what:<78}{value:>10.4g}  {target}", flush=True)
    misses.extend([what] * (not met))
