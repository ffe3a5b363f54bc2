"""deploykit beside its peers, on each runtime, in one run"""

import pickle
from dataclasses import dataclass

import numpy as np

from benchmarks import peers, publishing
from benchmarks.common import DEMO_MODEL, MODELS, NO_SLOWER, ROOT, SHARED, WORK, YOLO11, YOLO13, record
from benchmarks.entries import OURS, RUNTIMES, Entry, entries, reference
from benchmarks.measuring import Judge, Quality, files_of, milliseconds, runner
from deploykit.core.errors import DeploykitError


@dataclass
class Row:
    entry: Entry
    quality: Quality | None = None  # None if the tool failed, or its file does not run.
    megabytes: float = 0
    times: np.ndarray | None = None

    @property
    def latency(self):
        return float(np.median(self.times))


def _rows(model):
    rows, runners = [Row(entry) for entry in entries(model)], {}
    bundle, images = reference(model)
    judge = Judge(peers.traced(model), bundle, images)
    for index, row in enumerate(rows):
        if row.entry.run.code == 0:
            try:
                row.quality = judge(run := runner(row.entry, bundle))
            except (DeploykitError, ValueError, IndexError) as error:
                print(f"     {row.entry.path.name} does not run: {error}")
                continue
            runners[index], row.megabytes = run, sum(path.stat().st_size for path in files_of(row.entry).values()) / 1e6
    for index, times in zip(runners, milliseconds(runners.values(), judge.inputs[0]), strict=True):
        rows[index].times = times
    return rows


def _hold(what, rows, least):
    """Our fastest against the fastest of all the others."""
    own, other = (
        min((row for row in rows if (row.entry.tool == OURS) == mine), key=lambda row: row.latency, default=None)
        for mine in (True, False)
    )
    if other:
        ratio = float(np.median(other.times / own.times)) if own else 0
        record(f"{what}, against {other.entry.tool} in {other.entry.precision}", ratio, at_least=least)


def _hold_to_targets(model, rows):
    for runtime in RUNTIMES:
        here = [row for row in rows if row.entry.runtime == runtime and row.quality and row.quality.within_budget]
        floats = [row for row in here if row.entry.precision == "fp32"]
        _hold(f"{model.name}, {runtime}, FP32", floats, NO_SLOWER)
        for precision in ("fp32", "int8") if model is YOLO11 else ():
            pair = [row for row in here if row.entry.tool in (OURS, "Ultralytics") and row.entry.precision == precision]
            _hold(f"  {precision.upper()}", pair, 1.2)
        if runtime != "ncnn":
            _hold("  the fastest within the budget", here, 1.03 if model in (YOLO11, YOLO13) else NO_SLOWER)


def measure():
    results = {}
    for model in SHARED if MODELS.is_dir() else [DEMO_MODEL]:
        results[model.name] = _rows(model)
        _hold_to_targets(model, results[model.name])
        (WORK / "comparison.pickle").write_bytes(pickle.dumps(results))  # An hour's work survives a later failure.
    # The manual holds the shared models' figures, which the demo's must not replace.
    publishing.write(results, ROOT / "docs" if MODELS.is_dir() else WORK)
