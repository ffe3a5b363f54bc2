"""`python -m benchmarks [SECTION...]`. Exits 1 if a target is missed."""

import importlib
import os
import sys

from benchmarks import common

SECTIONS = ("main_job", "speed", "scaling", "int8", "zoo", "gate", "int8_peers", "tensorrt_names", "host", "docker")

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
if not common.MODELS.is_dir():
    sys.exit(f"There are no shared models in {common.ASSETS}. Set DEPLOYKIT_ASSETS.")
common.WORK.mkdir(parents=True, exist_ok=True)
for section in sys.argv[1:] or SECTIONS:
    module = importlib.import_module(f"benchmarks.{section}")
    print(f"\n{module.__doc__}", flush=True)
    module.measure()
sys.exit(f"\nMissed: {'; '.join(common.misses)}" if common.misses else 0)
