"""The stage that prunes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.core.choices import PConvForm
from deploykit.core.errors import DeploykitError
from deploykit.core.optional import imported
from deploykit.core.plan import Plan
from deploykit.core.record import Tensors
from deploykit.core.timing import UNDISTURBED_PERCENTILE, seconds_taken, take_turns
from deploykit.data.probes import one_of_each_shape
from deploykit.onnxkit.nodes import name_of, shape_of
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.work import multiply_adds
from deploykit.passes.prune.layers import is_layer
from deploykit.passes.prune.results import PrunedModule, Pruning, PruningTiming
from deploykit.passes.prune.student import Student
from deploykit.passes.rewrite import pconv
from deploykit.passes.rewrite.exact import optimize
from deploykit.passes.rewrite.results import Rewrites
from deploykit.passes.stage import Change, Stage, State
from deploykit.targets import runtimes

# These are set by judgement. They trade the length of the timing against its noise.
_TIMING_SECONDS = 2
_FEWEST_TIMED_RUNS = 10


class Prune(Stage):
    """Removes channels and branches until the target's cost model gives the speedup, and recovers the accuracy.

    The choice does not depend on the precision, so an export in another precision reuses all of this work.
    """

    name = "prune"
    may_change = Change.WITHIN_BUDGET

    def is_needed(self) -> bool:
        return self.job.speedup is not None

    def run(self, state: State) -> State:
        job = self.job
        assert job.speedup and job.images and job.images.distil, "the command refuses --speedup without images"
        feeds = one_of_each_shape(job.task.signature)
        unpruned = Student.unpruned(state.float_model, feeds[0])
        self._require_within_reach(job.speedup, unpruned, feeds[0])

        imported("torch", "--speedup needs PyTorch. Export on a workstation, and copy the bundle to the device.")
        from deploykit.passes.prune.recovery.recipe import prune_and_recover

        recovered = prune_and_recover(unpruned, job, feeds[0])
        model = recovered.student.model
        # A form that the user has chosen must stay, and a second rewrite would no longer recognize its block.
        if job.pconv_form is PConvForm.AUTO:
            with job.progress.working("Rewriting the pruned graph"):
                model, _ = optimize(model, feeds, job.target, cost=job.cost)

        pruning = Pruning(
            speedup=job.speedup,
            effort=job.effort,
            estimated_speedup=job.pruning_cost(list(unpruned.model.graph)) / job.pruning_cost(list(model.graph)),
            timing=self._timing(state.float_model, model, feeds[0]) if runtimes.runs_here(job.target) else None,
            modules=tuple(_modules(unpruned.model.graph, recovered.student.model.graph)),
            rounds=recovered.rounds,
            images=len(job.images.distil.files),
            steps=recovered.steps,
            steps_reused=recovered.steps_reused,
            device=recovered.device,
            distillation_helped=recovered.distillation_helped,
        )
        return replace(
            state,
            float_model=model,
            unpruned_model=state.float_model,
            rewrites=_with_remaining_pconvs(state.rewrites, model.graph),
            pruning=pruning,
            calibrated_on=job.images.calibration_fingerprints,
            remedy="The pruned model loses too much. Lower --speedup, or raise --effort.",
        )

    def _require_within_reach(self, speedup: float, unpruned: Student, feeds: Tensors) -> None:
        greatest = math.floor(100 * unpruned.greatest_speedup(self.job.pruning_cost, feeds)) / 100
        if speedup > greatest:
            raise DeploykitError(
                f"--speedup {speedup:g} is out of reach. Removing all that can be removed would make this model "
                f"about {greatest:g} times as fast on {self.job.target.name}, and would ruin it.",
                "Ask for much less, or use a smaller --imgsz.",
            )

    def _timing(self, exact: ir.Model, pruned: ir.Model, feeds: Tensors) -> PruningTiming:
        job = self.job
        precision = job.target.precisions[0]
        with job.progress.working("Timing the pruned graph"):
            load = partial(
                runtimes.for_timing, job.target, plan=Plan.all_in(precision), inputs=job.task.signature.inputs
            )
            measurements = [partial(seconds_taken, load(model, threads=1), feeds) for model in (exact, pruned)]
            seconds = take_turns(measurements, seconds=_TIMING_SECONDS, fewest=_FEWEST_TIMED_RUNS)
        before, after = (1e3 * np.percentile(seconds, UNDISTURBED_PERCENTILE, axis=1)).tolist()
        return PruningTiming(precision=precision, before=before, after=after)


def _modules(before: ir.Graph, after: ir.Graph) -> Iterator[PrunedModule]:
    """Yields what each module lost, from the input to the output."""
    old_layers, new_layers = _layers_by_module(before), _layers_by_module(after)
    for name, old in old_layers.items():
        new = new_layers[name]
        yield PrunedModule(
            name=name,
            layers_before=len(old),
            layers_after=len(new),
            channels_before=_channels_written(old),
            channels_after=_channels_written(new),
            multiply_adds_before=sum(map(multiply_adds, old)),
            multiply_adds_after=sum(map(multiply_adds, new)),
        )


def _layers_by_module(graph: ir.Graph) -> dict[str, list[ir.Node]]:
    layers = defaultdict(list)
    for layer in filter(is_layer, graph):
        layers[label(layer)].append(layer)
    return layers


def _channels_written(layers: list[ir.Node]) -> int:
    return sum(shape_of(layer.outputs[0])[1] for layer in layers)


def _with_remaining_pconvs(rewrites: Rewrites, graph: ir.Graph) -> Rewrites:
    """Points each PConv's record at the nodes that now do its work. One that was removed whole has none."""
    convolutions = pconv.convolutions_by_block(graph)
    blocks = tuple(
        block.model_copy(update={"convolutions": tuple(map(name_of, convolutions[block.name]))})
        for block in rewrites.blocks
    )
    return rewrites.model_copy(update={"blocks": blocks})
