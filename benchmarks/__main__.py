"""`python -m benchmarks [SECTION...]`. Exits 1 if a target is missed."""

import importlib
import os
import sys

from benchmarks import common

SECTIONS = (
    *("limits", "main_job", "speed", "scaling", "int8", "zoo", "gate", "costly_faults", "int8_peers"),
    *("tensorrt_names", "docker", "host", "timing", "installing", "compare", "tasks", "pruning"),
    *("arithmetic", "streams"),
)
WITHOUT_ASSETS = {"tensorrt_names", "docker", "installing", "compare"}

# CI turns off OpenVINO's telemetry, and NNCF_CI that of NNCF.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", CI="true", NNCF_CI="1")
os.environ["PYTHONPATH"] = os.pathsep.join([str(common.ROOT), str(common.MODELS)])  # Ultralytics has no --code.
sections = sys.argv[1:] or SECTIONS
if not common.MODELS.is_dir() and not WITHOUT_ASSETS.issuperset(sections):
    sys.exit(f"There are no shared models in {common.ASSETS}. Set DEPLOYKIT_ASSETS.")
common.WORK.mkdir(parents=True, exist_ok=True)
for section in sections:
    module = importlib.import_module(f"benchmarks.{section}")
    print(f"\n{module.__doc__}", flush=True)
    module.measure()
sys.exit(f"\nMissed: {'; '.join(common.misses)}" if common.misses else 0)
