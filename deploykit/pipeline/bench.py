"""Times a bundle from frames to findings, stage by stage."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import BenchOptions, Precision
from deploykit.core.plan import Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.core.record import Array, Tensors
from deploykit.core.results import BenchResult, Latency, Speed
from deploykit.data.preprocess import to_image
from deploykit.pipeline.compiling import compiled
from deploykit.precision.planning import plan_fp16
from deploykit.predictor import Predictor, as_pixels
from deploykit.predictor.loading import load
from deploykit.targets import jetson
from deploykit.targets.support import require_precision
from deploykit.tasks import task_for

_STAGES = ("preprocess", "inference", "postprocess")
_WARM_UP, _FEWEST_RUNS, _TURN = 0.1, 20, 10  # A share of the time; and runs, in all and before the other's turn.


def bench(folder: Path, options: BenchOptions, progress: Progress = SILENT) -> BenchResult:
    bundle = Bundle.open(folder)
    signature = bundle.manifest.signature
    port, feeds = signature.inputs[0], max(bundle.samples(), key=lambda sample: sample.batch.images).batch.feeds
    if options.image:
        frames = [as_pixels(options.image)] * port.shape[0]
    else:
        frames = [to_image(row, port, how) for row in feeds[port.name]] if (how := signature.preprocessing) else []
    with ExitStack() as loaded:
        predictors = {bundle.manifest.result.precision: (own := loaded.enter_context(load(bundle, options)))}
        if options.against:
            with progress.stage(f"Building in {options.against.name}"):
                predictors[options.against] = loaded.enter_context(_in_other_precision(bundle, options, own))
        with progress.stage("Timing"):
            runs = [partial(_stage_seconds, predictor, frames, feeds) for predictor in predictors.values()]
            _take_turns(runs, _WARM_UP * options.seconds, 1)
            timings = _take_turns(runs, options.seconds, _FEWEST_RUNS)
    speed, *other = (
        _speed(precision, predictor, seconds, port.shape[0])
        for (precision, predictor), seconds in zip(predictors.items(), timings, strict=True)
    )
    return BenchResult(
        frame=frames[0].shape[:2] if frames else None,
        batch=port.shape[0],
        power_mode=jetson.power_mode(),
        speed=speed,
        against=other[0] if other else None,
        notes=own.notes,
    )


def _in_other_precision(bundle: Bundle, options: BenchOptions, own: Predictor) -> Predictor:
    manifest, precision = bundle.manifest, options.against
    assert precision is not None
    require_precision(bundle.target, precision)
    if precision is manifest.result.precision:
        raise DeploykitError(f"The bundle is {precision.name} already.", "Drop --against, or name another precision.")
    if own.notes or options.provider:
        raise DeploykitError(
            "--against compares two builds on the bundle's own target, and this would not run on it.",
            "Run it on the device, without --provider.",
        )
    model, task = bundle.graph(Role.FLOAT), task_for(manifest.signature, options.conf or manifest.conf, options.iou)
    batches = (sample.batch for sample in bundle.samples())
    plan = plan_fp16(model, task, batches) if precision is Precision.FP16 else Plan(precision)
    return Predictor(task, compiled(model, plan, bundle.target, manifest.signature.inputs, options.threads))


def _stage_seconds(predictor: Predictor, frames: Sequence[Array], feeds: Tensors) -> Array:
    """A model that reads no images is fed a stored sample."""
    start = time.perf_counter()
    feeds, views = predictor.prepare(frames) if frames else (feeds, [])
    prepared = time.perf_counter()
    outputs = predictor.runtime(feeds)
    inferred = time.perf_counter()
    predictor.decode(outputs, views)
    return np.diff([start, prepared, inferred, time.perf_counter()])


def _take_turns(runs: Sequence[Callable[[], Array]], seconds: float, fewest: int) -> list[Array]:
    """So that heat and other programs slow all alike."""
    timings: list[list[Array]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    while len(timings[0]) < fewest or time.perf_counter() < deadline:
        for run, spent in zip(runs, timings, strict=True):
            spent += [run() for _ in range(min(_TURN, fewest))]
    return [np.array(spent) for spent in timings]


def _speed(precision: Precision, predictor: Predictor, seconds: Array, batch: int) -> Speed:
    columns = dict(zip(_STAGES, seconds.T, strict=True)) | {"total": seconds.sum(1)}
    return Speed(
        precision=precision,
        runtime=predictor.runtime.name,
        runs=len(seconds),
        stages={
            name: Latency(median=1e3 * np.median(spent), p99=1e3 * np.percentile(spent, 99))
            for name, spent in columns.items()
        },
        images_per_second=batch / columns["total"].mean(),
    )
