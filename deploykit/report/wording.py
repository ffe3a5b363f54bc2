"""Puts results into words, as short labelled rows. Every view is made of these, so that all of them say the same."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.errors import counted, listing
from deploykit.gate.results import Accuracy, Divergence, Parity
from deploykit.passes.prune.results import Pruning
from deploykit.passes.rewrite.results import Rewrites
from deploykit.results import (
    BenchResult,
    BuildResult,
    CheckResult,
    Diagnosis,
    ExportResult,
    Inspection,
    ModuleTime,
    PackageResult,
    PredictResult,
    Result,
)
from deploykit.targets.results import EngineLayer

Row = tuple[str, str]  # It holds a label and its text.

# Set by judgement. On fewer images than this, the summary warns that a score means little. No check depends on it.
_FEW_IMAGES = 30
_MODULES_SHOWN = 15  # So many fit a terminal beside the other rows.
_STEPS_IN_A_BUDGET = 5  # Scores are shown finely enough to tell this many steps within the budget apart.


class Summary(NamedTuple):
    """What the terminal shows of a result."""

    title: str
    rows: Sequence[Row]
    notes: Sequence[str] = ()


def summary_of(result: Result) -> Summary:
    match result:
        case ExportResult():
            engine_notes = result.engine.notes if result.engine else ()
            rows = [*export_rows(result), *_next_step_rows(result)]
            return Summary(export_headline(result), rows, (*result.notes, *engine_notes))
        case CheckResult():
            rows = [*_engine_layer_rows(result.layers), *parity_rows(result.parity)]
            return Summary(check_headline(result), rows, result.notes)
        case BuildResult():
            return Summary(str(result.engine.parent), [*_build_rows(result)], result.notes)
        case Inspection():
            return Summary(f"{result.source}, for {result.target}", [*_inspection_rows(result)], result.notes)
        case PredictResult():
            return Summary(counted(result.images, "image"), [*_predict_rows(result)], result.notes)
        case BenchResult():
            return Summary(_bench_headline(result), [*bench_rows(result)], result.notes)
        case PackageResult():
            return Summary(str(result.folder), [("Wrote", str(file)) for file in result.files], result.notes)
        case Diagnosis():
            title = "This machine is ready" if result.passed else "This machine needs a fix"
            return Summary(title, [*_doctor_rows(result)])
    raise TypeError(f"There is no summary for a {type(result).__name__}.")


def export_headline(result: ExportResult) -> str:
    headline = f"{result.precision.name}, pruned" if result.pruning else result.precision.name
    if not result.pconvs_in_fp16:
        return headline
    return f"{headline}, with {counted(result.pconvs_in_fp16, 'PConv')} in {result.float_precision.name}"


def check_headline(result: CheckResult) -> str:
    return f"{result.subject}, in {result.parity.precision.name}"


def export_rows(result: ExportResult) -> Iterator[Row]:
    """Yields what the export did to the model, and what the gate made of it."""
    yield from _rewrite_rows(result)
    if result.pruning:
        yield from _pruning_rows(result.pruning)
    if result.precision is Precision.INT8:
        conversions = counted(result.conversions, "precision conversion")
        yield "INT8 share", f"{result.int8_share:.0%} of the work, with {conversions}"
    if result.plans_judged > 1:
        refused = result.plans_judged - 1 if result.parity.passed else result.plans_judged
        yield "Plans", f"the gate judged {result.plans_judged}, each safer than the last, and refused {refused}"
    yield from parity_rows(result.parity)
    if result.pruning and result.pruning.advice:
        yield "Try", result.pruning.advice


def _pruning_rows(pruning: Pruning) -> Iterator[Row]:
    channels = sum(module.channels_before for module in pruning.modules)
    lost_channels = channels - sum(module.channels_after for module in pruning.modules)
    lost_layers = sum(module.layers_before - module.layers_after for module in pruning.modules)
    yield "Pruned", f"{lost_channels:,} of {channels:,} channels, and {counted(lost_layers, 'whole layer')}"
    distilled = f"{counted(pruning.steps, 'step')} on {counted(pruning.images, 'image')}, on the {pruning.device}"
    if pruning.steps_reused:
        distilled += f"; {pruning.steps_reused} of those steps come from an earlier run"
    if pruning.steps and not pruning.distillation_helped:
        distilled += ". That did not improve on the least-squares refit, which is kept"
    yield "Distilled", distilled
    estimate = f"{pruning.estimated_speedup:.2f}"
    if timing := pruning.timing:
        times = _change("{:.2f} ms", timing.before, timing.after)
        measured = f"{timing.before / timing.after:.2f} times the exact export's"
        yield "Speed", f"{measured}: {times}, timed here in {timing.precision.name}. The estimate was {estimate}"
    else:
        yield (
            "Speed",
            f"{estimate} times the exact export's. That is the cost model's estimate, and was not timed",
        )


def _next_step_rows(result: ExportResult) -> Iterator[Row]:
    if not result.parity.passed:
        yield "Report", str(result.folder / "report.html")
        return
    yield "Bundle", str(result.folder)
    if result.engine:
        yield from _build_rows(result.engine)
    else:
        yield "Next", result.next_step


def _inspection_rows(result: Inspection) -> Iterator[Row]:
    for block in result.rewrites.blocks:
        start, stop = block.convolved
        yield "PConv", f"{block.name}: channels {start} to {stop} of {block.channels}, {block.form}"
    yield from _rewrite_rows(result)
    for reason in result.rewrites.declined:
        yield "Declined", reason
    for target, problems in result.unsupported.items():
        support = f"cannot run {listing(problems)}" if problems else "has every operator"
        yield target, support
    for reason, modules in result.dla_fallbacks.items():
        yield "Off the DLA", f"{reason}: {listing(modules, 4)}"


def _rewrite_rows(result: ExportResult | Inspection) -> Iterator[Row]:
    yield "Rewritten", _rewrites_applied(result.rewrites)
    if result.rewrites.timings:
        *of_forms, of_model = result.rewrites.timings
        times = _change("{:.2f} ms", of_model.before / 1e3, of_model.after / 1e3)
        outcome = "kept" if of_model.faster else "no faster, so not kept"
        yield "Tuned", f"{counted(len(of_forms), 'form')} timed; {times}, {outcome}"
    before = result.before
    after = result.after
    yield "Convolutions", _change("{}", before.convolutions, after.convolutions)
    yield "Nodes", _change("{}", before.nodes, after.nodes)
    yield "Multiply-adds", _change("{:,.0f} M", before.multiply_adds / 1e6, after.multiply_adds / 1e6)
    yield "Weights", _change("{:.2f} MB", before.weight_bytes / 1e6, after.weight_bytes / 1e6)


def _change(template: str, before: float, after: float) -> str:
    """Returns a change such as "928 M → 929 M", with both figures in the same `template`."""
    return f"{template.format(before)} → {template.format(after)}"


def _rewrites_applied(rewrites: Rewrites) -> str:
    forms = Counter(block.form for block in rewrites.blocks)
    phrases = [f"{counted(number, 'PConv')} {form}" for form, number in forms.most_common()]
    phrases += [f"{rewrite} ({number})" for rewrite, number in Counter(rewrites.applied).most_common()]
    return ", ".join(phrases) or "nothing needed it"


def parity_rows(parity: Parity) -> Iterator[Row]:
    """Yields what the gate measured, then any failures with their place and remedy, and last the verdict."""
    for accuracy in parity.scores:
        yield "Accuracy", _accuracy(accuracy)
    for metric in parity.unscored:
        yield "Not scored", f"{metric}, since the labels have only boxes"
    if parity.agreement:
        yield "Agreement", _agreement(parity)
    failed = [check for check in parity.checks if not check.passed]
    for check in failed:
        yield "Failed", failure(check)
    if parity.divergence:
        yield "Where", _divergence(parity.divergence)
    if parity.worst_layers and not parity.passed:
        layers = ", ".join(f"{layer.module} {layer.error:.0%}" for layer in parity.worst_layers)
        yield "Worst INT8", f"{layers} ({parity.worst_layers[0].meaning})"
    # Checks come in the order of the stages, and the first failure explains the rest.
    if failed and failed[0].remedy:
        yield "Remedy", failed[0].remedy
    yield "Verdict", _verdict(parity)


def failure(check: Check) -> str:
    """Says what is wrong, for a check that has failed."""
    if check.compared == 0:
        return f"{check.subject}: there was nothing to compare for {check.name}"
    if check.problem.startswith("it "):  # With the subject in place of "it", the problem is a whole sentence.
        return f"{check.subject} {check.problem.removeprefix('it ')}."
    if check.problem:
        return f"{check.subject}: {check.problem}"
    return f"{check.subject}: {check.name} is {check.value:.3g}, and the limit is {check.limit:.3g}"


def decimals_for(accuracy: Accuracy) -> int:
    """Returns the number of decimals that shows a fifth of the budget, and three digits of a small score."""
    budget = accuracy.max_drop or 1 / _STEPS_IN_A_BUDGET
    scale = min(budget, abs(accuracy.reference) / 10 or 1, 1) if accuracy.is_own_metric else min(budget, 1)
    return math.ceil(math.log10(_STEPS_IN_A_BUDGET / scale))


def _accuracy(accuracy: Accuracy) -> str:
    decimals = decimals_for(accuracy)

    def points(value: float) -> str:
        return f"{round(value, decimals) + 0:.{decimals}f}"  # Adding zero turns -0.0 into 0.0.

    scores = f"{accuracy.metric} {points(accuracy.reference)} → {points(accuracy.exported)}"
    if accuracy.drop_interval is None:
        better = "lower" if accuracy.lower_is_better else "higher"
        calls = counted(accuracy.calls or 0, "call")
        return f"{scores} on {counted(accuracy.images, 'sample')}, by your metric ({better} is better; {calls})"
    least_loss, most_loss = accuracy.drop_interval
    interval = f"the loss is between {points(least_loss)} and {points(most_loss)} points (paired 95% interval)"
    text = f"{scores} on {counted(accuracy.images, 'image')}; {interval}"
    if accuracy.images_to_settle:
        more = float(f"{accuracy.images_to_settle:.2g}")  # It is an estimate, so two digits are enough.
        text += f". About {more:,.0f} more images would settle whether it is within --max-drop {accuracy.max_drop:g}"
    if accuracy.images < _FEW_IMAGES:
        text += ". These are too few images to judge by"
    return text


def _agreement(parity: Parity) -> str:
    text = "; ".join(f"{name}: {share:.2%}" for name, share in parity.agreement.items())
    if changes := parity.detections:
        text += f". Of {counted(changes.reference, 'detection')}, it loses {changes.lost} and gains {changes.gained}"
    return text


def _divergence(divergence: Divergence) -> str:
    if divergence.error_after is None:
        return f"{divergence.module} fails to run"
    errors = f"{divergence.error_before:.2g} before it and {divergence.error_after:.2g} after"
    return f"{divergence.module}: the relative error is {errors}"


def _verdict(parity: Parity) -> str:
    outcome = f"passed: {parity.verdict}" if parity.passed else parity.verdict
    inputs = counted(parity.images, "image") if parity.images else "seeded probes, with no images"
    if parity.accuracy and parity.accuracy.is_own_metric:
        inputs = f"your metric and {inputs}" if parity.images else "your metric"
    return f"{outcome} ({inputs}; {parity.runtime})"


def _build_rows(result: BuildResult) -> Iterator[Row]:
    yield "Engine", f"{result.engine} ({result.engine_bytes / 1e6:.2f} MB, {result.tensorrt})"
    if result.device:
        yield "Device", result.device
    yield from _engine_layer_rows(result.layers)
    if fusion := result.fusion:
        counts = f"{fusion.in_and_out} of {counted(fusion.convolutions, 'INT8 convolution')}"
        reformats = counted(fusion.reformats, "reformat")
        if fusion.is_measured:
            yield "INT8", f"{counts} are INT8 both in and out, and the engine has {reformats}"
        else:
            yield (
                "INT8",
                f"{counts} can be INT8 both in and out, with {reformats}. That is by the graph, not the engine",
            )
    yield "Log", str(result.log)
    for check in result.checks:
        if not check.passed:
            yield "Failed", failure(check)
            yield "Remedy", check.remedy
    if result.parity:
        yield from parity_rows(result.parity)
    else:
        yield "Verdict", str(result.verdict)


def _engine_layer_rows(layers: Sequence[EngineLayer]) -> Iterator[Row]:
    if not layers:
        return
    precisions = Counter(layer.precision.name if layer.precision else "other" for layer in layers)
    counts = ", ".join(f"{count} {precision}" for precision, count in precisions.most_common())
    reformats = sum(layer.is_reformat for layer in layers)
    yield "Layers", f"{counts}; {reformats} of them only reformat"


def _predict_rows(result: PredictResult) -> Iterator[Row]:
    if result.objects is not None:
        yield "Found", counted(result.objects, "object")
    if result.dropped is not None:
        yield "Dropped", f"{counted(result.dropped, 'frame')}, to keep up with the source"
    if result.reconnections:
        yield "Reconnected", counted(result.reconnections, "time")
    yield "Runtime", result.runtime
    yield "Results", str(result.folder)


def _bench_headline(result: BenchResult) -> str:
    headline = f"{result.speed.precision.name}, batch {result.batch}"
    if result.frame:
        height, width = result.frame
        headline += f", frames of {width}x{height}"
    return headline


def bench_rows(result: BenchResult) -> Iterator[Row]:
    """Yields the latency of each step and the throughput, and then any comparison with another precision."""
    speed = result.speed
    for step, latency in speed.stages.items():
        yield step.capitalize(), f"{latency.median:.2f} ms median, {latency.p99:.2f} ms p99"
    yield "Throughput", f"{speed.images_per_second:,.1f} images a second, over {speed.runs:,} runs, one at a time"
    yield "Runtime", speed.runtime
    if result.power_mode:
        yield "Power mode", result.power_mode
    if other := result.against:
        milliseconds = other.stages["inference"].median
        text = f"inference takes {milliseconds:.2f} ms, so {speed.precision.name} is {result.speedup:.2f} times as fast"
        if result.int8_does_not_pay:
            text += f". INT8 does not pay here: export with --precision {other.precision}"
        yield f"In {other.precision.name}", text
    yield from _profile_rows(result.modules)


def _profile_rows(modules: Sequence[ModuleTime]) -> Iterator[Row]:
    if not modules:
        return
    total = sum(module.milliseconds for module in modules)

    def time_of(milliseconds: float) -> str:
        return f"{milliseconds:.3f} ms, {milliseconds / (total or 1):.0%}"

    yield "Profile", f"the layers take {total:.2f} ms under the profiler, which slows them"
    for module in modules[:_MODULES_SHOWN]:
        yield f"  {module.module}", f"{time_of(module.milliseconds)}, in {counted(module.layers, 'layer')}"
    if others := modules[_MODULES_SHOWN:]:
        yield f"  {len(others)} more", f"{time_of(sum(module.milliseconds for module in others))}; --json lists them"


def _doctor_rows(result: Diagnosis) -> Iterator[Row]:
    for finding in result.findings:
        yield finding.topic, finding.state
        if finding.fix:
            label = "Fix" if finding.blocks else ""  # Advice that the machine can do without has no label.
            yield label, finding.fix
