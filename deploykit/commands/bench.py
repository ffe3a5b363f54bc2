"""`deploykit bench`: times a bundle, and perhaps the same model in another precision."""

from contextlib import ExitStack
from pathlib import Path

from deploykit.bundle.reading import Bundle
from deploykit.commands.options import BenchOptions
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.logs import logged_stage
from deploykit.core.plan import Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Signature
from deploykit.data.preprocess import to_image
from deploykit.gate.samples import example_of
from deploykit.passes.quantize.planning import plan_fp16
from deploykit.predictor.loading import load_predictor
from deploykit.predictor.predictor import Predictor, as_pixels
from deploykit.predictor.profiling import times_by_module
from deploykit.predictor.timing import measure_speeds
from deploykit.results import BenchResult, ModuleTime
from deploykit.targets import jetson, runtimes
from deploykit.tasks.base import Task

_PROFILED_RUNS = 21  # It is set by judgement: enough for a steady median of each layer.


def run(options: BenchOptions, progress: Progress = SILENT) -> BenchResult:
    bundle = Bundle.open(options.bundle)
    feeds = example_of(bundle.samples())
    frames = _frames(bundle.manifest.signature, feeds, options.image)
    with ExitStack() as loaded:
        with logged_stage("load"):
            own = loaded.enter_context(load_predictor(bundle, options))
        predictors = {bundle.manifest.precision: own}
        if options.against:
            _require_comparable(bundle, options.against, is_on_its_target=not (own.notes or options.provider))
            with logged_stage("build"), progress.working(f"Building in {options.against.name}"):
                other = _in_precision(options.against, bundle, own.task, options.threads)
            predictors[options.against] = loaded.enter_context(other)
        with logged_stage("time"), progress.working("Timing"):
            speeds = measure_speeds(predictors, frames, feeds, options.seconds)
        modules: tuple[ModuleTime, ...] = ()
        if options.profile:
            with logged_stage("profile"), progress.working("Profiling"):
                layers = own.runtime.layer_times(own.prepare(frames).feeds if frames else feeds, _PROFILED_RUNS)
                modules = times_by_module(bundle.float_model().graph, layers)
    return BenchResult(
        frame=frames[0].shape[:2] if frames else None,
        batch=own.signature.inputs[0].shape[0],
        power_mode=jetson.power_mode(),
        speed=speeds[0],
        against=speeds[1] if options.against else None,
        modules=modules,
        notes=own.notes,
    )


def _frames(signature: Signature, sample: Tensors, image: Path | None) -> list[Array]:
    """Returns one batch of frames: the user's image, or else a sample turned back into pixels."""
    spec = signature.inputs[0]
    if image:
        return [as_pixels(image)] * spec.shape[0]
    if signature.preprocessing is None:
        return []
    return [to_image(row, spec, signature.preprocessing) for row in sample[spec.name]]


def _require_comparable(bundle: Bundle, precision: Precision, *, is_on_its_target: bool) -> None:
    bundle.target.require_precision(precision)
    if precision is bundle.manifest.precision:
        raise DeploykitError(f"The bundle is {precision.name} already.", "Drop --against, or name another precision.")
    if not is_on_its_target:
        raise DeploykitError(
            "--against compares two builds on the bundle's own target, and this would not run on it.",
            "Run it on the device, without --provider.",
        )


def _in_precision(precision: Precision, bundle: Bundle, task: Task, threads: int | None) -> Predictor:
    model = bundle.float_model()
    batches = (sample.batch for sample in bundle.samples())
    plan = plan_fp16(model, task, batches) if precision is Precision.FP16 else Plan.all_in(precision)
    return Predictor(task, runtimes.for_timing(bundle.target, model, plan, task.signature.inputs, threads))
