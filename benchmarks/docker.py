"""What install-jetson.sh installs, resolved for a Jetson. Nothing may need a compiler"""

import subprocess
import sys

from benchmarks.common import ROOT, record


def measure():
    for jetpack, python, glibc in ((6, "3.10", 35), (7, "3.12", 39)):
        files = [f"requirements/{name}.txt" for name in ("portable", "cuda", "board")]
        platform = ["--python-version", python, "--python-platform", f"aarch64-manylinux_2_{glibc}"]
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", *files, *platform, "--no-header", "--no-annotate"]
        command += ["--only-binary", ":all:"]
        done = subprocess.run(command, input="numpy==1.*", cwd=ROOT, capture_output=True, text=True)
        record(f"JetPack {jetpack}, Python {python}: the resolver's exit code", done.returncode, at_most=0)
        record("  packages", len(done.stdout.split()))
        record("  of them PyTorch", done.stdout.count("torch=="), at_most=0)
