"""Says where a model went wrong, and what budget it would meet. Nothing here changes whether it passes."""

import math
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.plan import Plan
from deploykit.core.record import Tensors
from deploykit.gate import limits
from deploykit.gate.comparison import Comparison, TaskComparison
from deploykit.gate.locate import locate
from deploykit.gate.profile import rounding_errors
from deploykit.gate.results import Divergence, LayerError
from deploykit.onnxkit.provenance import label

_LAYERS_LISTED = 5
# Set by judgement. A limit on a share includes an allowance for chance, which grows more slowly than the budget. So a
# budget that was raised only in proportion to the excess could fail again.
_BUDGET_HEADROOM = 2


def divergence(failed: Comparison, reference_graph: ir.Model) -> Divergence | None:
    """Returns the first module at which a candidate that failed departs from the reference, if it can be found."""
    graph = failed.candidate.graph
    if not failed.candidate.runs_the_graph:
        return None
    if failed.run_error:
        return _node_that_cannot_run(graph, failed.run_error)
    if graph is reference_graph or not failed.outliers:
        return None
    worst_input = failed.outliers[0].batch.feeds
    try:
        return locate(reference_graph, graph, worst_input, failed.policy.precision, failed.task.signature.parts)
    except DeploykitError:
        return None  # The verdict stands, even if a graph's inner tensors cannot be read.


def _node_that_cannot_run(model: ir.Model, run_error: str) -> Divergence | None:
    for node in model.graph:
        if f"'{node.name}'" in run_error:  # ONNX Runtime quotes the name of the node that failed.
            return Divergence(module=label(node), error_before=None, error_after=None)
    return None


def worst_layers(
    comparison: Comparison, planned: tuple[ir.Model, Plan] | None, example: Tensors
) -> tuple[LayerError, ...]:
    """Returns the INT8 layers that add the most error: by the plan if there is one, and otherwise by each Q/DQ pair."""
    if planned:
        errors = _planned_error_shares(*planned)
        meaning = "of the error that INT8 adds"
    elif comparison.run_error:
        return ()
    else:
        errors = rounding_errors(comparison.candidate.graph, example)
        meaning = "change to a typical channel"
    worst = sorted(errors, key=lambda module: errors[module], reverse=True)[:_LAYERS_LISTED]
    return tuple(LayerError(module=module, error=errors[module], meaning=meaning) for module in worst)


def _planned_error_shares(float_model: ir.Model, plan: Plan) -> dict[str, float]:
    """Returns each module's share of the error that the plan records for its INT8 layers."""
    errors: dict[str, float] = defaultdict(float)
    for node in float_model.graph:
        layer = plan.layers.get(node.name or "")
        if layer and layer.precision is Precision.INT8 and layer.error:
            errors[label(node)] += layer.error
    total = sum(errors.values())
    return {module: error / total for module, error in errors.items()}


def with_budget_offered(checks: Sequence[Check], comparison: TaskComparison) -> tuple[Check, ...]:
    """Returns the checks, with a larger --max-drop added to their remedies if that would cure every failure."""
    budget = _budget_that_passes([check for check in checks if not check.passed], comparison)
    if budget is None:
        return tuple(checks)
    offer = f" To accept this loss, give --max-drop {budget:g}."
    return tuple(
        check if check.passed else check.model_copy(update={"remedy": check.remedy + offer}) for check in checks
    )


def _budget_that_passes(failed: Sequence[Check], comparison: TaskComparison) -> float | None:
    """Returns a --max-drop under which all these checks would pass, or None if no budget should excuse them."""
    policy = comparison.policy
    if not failed or not comparison.scores or (policy.precision is Precision.FP32 and not policy.pruned):
        return None
    id_prefix = comparison.candidate.id_prefix
    agreement_ids = {f"{id_prefix}.{measure.id}" for measure in comparison.measures}
    curable_ids = agreement_ids | {f"{id_prefix}.{scores.pair.id_of('loss')}" for scores in comparison.scores}
    if any(check.id not in curable_ids or not check.compared for check in failed):
        return None

    task = comparison.task.signature.task
    budget_behind_limits = policy.agreement_factor(task) * limits.default_max_drop(task)
    needed = max(scores.pair.loss for scores in comparison.scores)
    for check in failed:
        if check.id in agreement_ids:
            needed = max(needed, _BUDGET_HEADROOM * budget_behind_limits * check.value / (check.limit or 1))
    if not 0 < needed < math.inf:
        return None
    scale = 10 ** max(2, 1 - math.floor(math.log10(needed)))  # It keeps two decimals, or two digits of a smaller loss.
    return float(math.ceil(scale * needed) / scale)
