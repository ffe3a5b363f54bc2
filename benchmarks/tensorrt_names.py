"""The names in TensorRT's published bindings, against the list that the tests' stand-ins are held to"""

import json
import os
import re
import subprocess
import sys

from benchmarks.common import ROOT, WORK, record

LISTED = ROOT / "tests" / "tensorrt_names.json"
WHEELS = ("tensorrt-bindings==8.6.1", *(f"tensorrt-cu12-bindings=={v}" for v in ("10.3.0", "10.16.1.11", "11.4.0.106")))
CLASSES = """
    Builder BuilderFlag DataType DeviceType EngineInspector IBuilderConfig ICudaEngine IExecutionContext ILayer ILogger
    INetworkDefinition IOptimizationProfile IProfiler IProgressMonitor ITensor ITimingCache LayerInformationFormat
    LayerType MemoryPoolType
    NetworkDefinitionCreationFlag OnnxParser OnnxParserFlag ProfilingVerbosity Runtime TensorIOMode
"""
LIST = """
import json, sys, tensorrt_bindings as trt
def names(cls):
    members = getattr(cls, "__members__", None)
    return " ".join([f"{k}={int(v)}" for k, v in members.items()] if members else (n for n in dir(cls) if n[0] != "_"))
print(json.dumps({name: names(getattr(trt, name)) for name in sys.argv[1:] if hasattr(trt, name)}))
"""


def _output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def names_in(wheel):
    """The bindings come without TensorRT's libraries, and import once empty ones stand in for those."""
    folder = WORK / wheel
    _output(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target", folder, wheel)
    module = folder / "tensorrt_bindings" / "tensorrt.so"
    wanted = re.findall(r"U ((?:create|get|init|_ZN\d+nv)\w+)$", _output("nm", "-D", module), re.MULTILINE)
    for library in re.findall(r"\[(libnv\S+)\]", _output("readelf", "-d", module)):
        source = "".join(f"void {name}(void) {{}}" for name in wanted)
        _output("gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / library, input=source)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}
    return json.loads(_output(sys.executable, "-c", LIST, *CLASSES.split(), env=environment))


def measure():
    found = {wheel.partition("==")[2]: names_in(wheel) for wheel in WHEELS}
    (WORK / LISTED.name).write_text(json.dumps(found, indent=1) + "\n")
    listed = json.loads(LISTED.read_text())
    for version, classes in found.items():
        differing = sum(names != listed.get(version, {}).get(name) for name, names in classes.items())
        record(f"TensorRT {version}: classes that differ from {LISTED.name}", differing, at_most=0)
