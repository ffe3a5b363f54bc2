"""The stages that rewrite the traced graph."""

from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from deploykit.core.parallel import CORES
from deploykit.data.probes import one_of_each_shape
from deploykit.onnxkit.shapes import annotate_shapes
from deploykit.passes.rewrite.exact import legalized, optimize
from deploykit.passes.rewrite.tuning import RuntimeTimer
from deploykit.passes.stage import Change, Stage, State


class Rewrite(Stage):
    """Merges branches, folds BatchNorm and rewrites each PConv, wherever the target's cost model says that it pays."""

    name = "rewrite"
    may_change = Change.NONE

    def run(self, state: State) -> State:
        job = self.job
        timer = RuntimeTimer(job.target) if job.tune else None
        feeds = one_of_each_shape(job.task.signature)
        rewrite = partial(optimize, state.float_model, feeds, job.target, job.pconv_form, cost=job.cost)
        # Nothing else runs meanwhile, so numpy may have every core.
        with job.progress.working("Rewriting the graph"), threadpool_limits(CORES, "blas"):
            annotate_shapes(state.float_model, feeds[0])
            model, rewrites = rewrite()
        if timer:
            with job.progress.working("Timing the forms"):
                tuned_model, tuned_rewrites = rewrite(measured_cost=timer)
                # A fragment is timed without its surroundings, so the whole graph has the last word.
                saving = timer("the whole tuned graph", model, tuned_model)
            if saving is not None and saving > 0:
                model, rewrites = tuned_model, tuned_rewrites
            rewrites = rewrites.model_copy(update={"timings": tuple(timer.timings)})
        return replace(state, float_model=model, rewrites=rewrites)


class Legalize(Stage):
    """Only spells the operators that the target lacks with others, and so leaves a file's own Q/DQ where it is."""

    name = "legalize"
    may_change = Change.NONE

    def run(self, state: State) -> State:
        feeds = one_of_each_shape(self.job.task.signature)[0]
        annotate_shapes(state.float_model, feeds)
        return replace(state, float_model=legalized(state.float_model, feeds, self.job.target))
