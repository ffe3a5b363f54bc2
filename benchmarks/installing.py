"""Installs outside the checkout, as a stranger would, and runs the main job, on each of DEPLOYKIT_PYTHONS"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import DEMO, DEMO_MODEL, ROOT, record

UV = [sys.executable, "-m", "uv", "--quiet"]  # It links PyTorch's gigabytes from its cache, where pip copies them.


def _main_job(python, requirement, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shutil.copytree(DEMO_MODEL.data[1], folder / "data"), shutil.copy(DEMO, folder)
    steps = (
        [*UV, "venv", "--python", python, "env"],
        [*UV, "pip", "install", "--python", "env", requirement],
        ["env/bin/deploykit", "export", "best.pt", "--fp16-pconv", "--data", "data"],
        ["env/bin/deploykit", "check", "best.pt", "best_deploy"],
    )
    return sum(subprocess.run(step, cwd=folder, env=environment, stdout=sys.stderr).returncode != 0 for step in steps)


def measure():
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*UV, "build", "--out-dir", scratch, ROOT], check=True)
        sources = {"the wheel": next(Path(scratch).glob("*.whl")), "the git URL": f"git+{ROOT.as_uri()}"}
        for python in os.environ.get("DEPLOYKIT_PYTHONS", sys.executable).split():
            name = subprocess.check_output([python, "--version"], text=True).strip()
            for what, requirement in sources.items():
                failed = _main_job(python, requirement, Path(tempfile.mkdtemp(dir=scratch)))
                record(f"{name}, from {what}: steps that failed", failed, at_most=0)
