"""Loads and calls the function that `--metric` names. It takes `run`, feeds it its own data, and returns a score."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError, counted, raised_in
from deploykit.core.record import Array, Tensors
from deploykit.core.runtime import Runner
from deploykit.core.signature import Signature, TensorSpec
from deploykit.data.iterables import as_array
from deploykit.gate.options import MetricFile, MetricFunction, MetricOptions

_NOT_OURS = "The error comes from your code. `run` takes the inputs by position, and returns a list of numpy arrays."


class Measurement(NamedTuple):
    score: float
    samples: int  # How many the function has passed to `run`.


@dataclass(frozen=True)
class OwnMetric:
    """The user's function. It holds the data that judges, so it is called on finished models alone."""

    name: str
    function: MetricFunction
    lower_is_better: bool
    imports: Callable[[], AbstractContextManager[None]] = nullcontext  # It is called within this context.

    @classmethod
    def from_options(cls, options: MetricOptions) -> "OwnMetric | None":
        """Returns the metric that the options give, if any. A file is run now, so that its errors come early."""
        given = options.metric
        if given is None:
            return None
        if not isinstance(given, MetricFile):
            function = given.func if isinstance(given, partial) else given
            return cls(getattr(function, "__name__", type(function).__name__), given, options.lower_is_better)
        module = ModuleType(given.path.stem)
        module.__file__ = str(given.path.resolve())
        imports = partial(_as_a_script, module)
        with _blaming_the_user(str(given.path)), imports():
            exec(compile(given.path.read_bytes(), given.path, "exec"), vars(module))
        if not callable(getattr(module, given.function, None)):
            raise DeploykitError(
                f"{given.path} has no function called {given.function}.", f"Define `{given.function}(run)` in it."
            )
        return cls(given.function, getattr(module, given.function), options.lower_is_better, imports)

    def measure(self, model: Runner, signature: Signature) -> Measurement:
        """Calls the function once, with a `run` for this model."""
        run = _Run(model, signature)
        with _blaming_the_user(f"Your metric `{self.name}`"), self.imports():
            returned = self.function(run)
        score = as_array(returned)
        if score.size != 1 or score.dtype.kind not in "iuf":
            raise DeploykitError(
                f"Your metric `{self.name}` returned {returned!r:.80}, which is not a number.",
                "Return one score, in points.",
            )
        if not run.samples:
            raise DeploykitError(
                f"Your metric `{self.name}` never ran the model, so its score says nothing about it.",
                "Get the outputs from `run(*inputs)`. It is called once for each model, so read its data anew.",
            )
        return Measurement(float(score.item()), run.samples)

    def reads_the_outputs(self, score: float, model: Runner, signature: Signature) -> bool:
        """Returns whether the function gives anything but `score` when all of a model's outputs are made zero."""

        def zeros(feeds: Tensors) -> Tensors:
            return {name: np.zeros_like(values) for name, values in model(feeds).items()}

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self.measure(zeros, signature).score != score
        except DeploykitError:
            return True  # It has stumbled over the zeros, so it does look at them.


@contextmanager
def _as_a_script(module: ModuleType) -> Iterator[None]:
    """Lets a file import its neighbours, and lets a DataLoader's workers find its classes."""
    name, earlier_path = module.__name__, list(sys.path)
    sys.path.insert(0, str(Path(str(module.__file__)).parent))
    earlier = sys.modules.get(name, module)
    # The caller may have imported this very file. Any other module of its name stays where it is.
    if Path(getattr(earlier, "__file__", None) or "").resolve() == Path(str(module.__file__)):
        sys.modules[name] = module
    try:
        yield
    finally:
        sys.path[:] = earlier_path
        if earlier is module:
            sys.modules.pop(name, None)
        else:
            sys.modules[name] = earlier


@contextmanager
def _blaming_the_user(subject: str) -> Iterator[None]:
    try:
        yield
    except DeploykitError:
        raise  # It comes from `run`, and says what was wrong with the call.
    except (Exception, SystemExit) as error:
        raise DeploykitError(f"{subject} {raised_in(error)}.", _NOT_OURS) from error


class _Run:
    """The `run` that the function gets. It takes any number of samples, whatever the model's own batch size."""

    def __init__(self, model: Runner, signature: Signature) -> None:
        self._model = model
        self._signature = signature
        self.samples = 0

    def __call__(self, *inputs: Any) -> list[Array]:
        specs = self._signature.inputs
        arrays = [as_array(each) for each in inputs]
        _require_fit(arrays, specs)
        count, batch_size = len(arrays[0]), specs[0].shape[0]
        pieces = []
        for start in range(0, count, batch_size):
            rows = np.arange(start, min(start + batch_size, count))
            with_repeats = np.resize(rows, batch_size)
            feeds = {
                spec.name: np.array(each[with_repeats], spec.dtype) for spec, each in zip(specs, arrays, strict=True)
            }
            outputs = self._model(feeds)
            pieces.append([self._own_rows(outputs[spec.name], len(rows), count) for spec in self._signature.outputs])
        self.samples += count
        return [np.concatenate(values) for values in zip(*pieces, strict=True)]

    def _own_rows(self, values: Array, rows: int, count: int) -> Array:
        """Drops the rows of the repeats that fill up a batch."""
        batch_size = self._signature.inputs[0].shape[0]
        if values.shape[:1] == (batch_size,):
            return values[:rows]
        if count != batch_size:
            raise DeploykitError(
                f"Your metric gave `run` {counted(count, 'sample')}, but an output of the model has no axis for them.",
                f"Give it {batch_size} at a time.",
            )
        return np.atleast_1d(values)


def _require_fit(arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> None:
    def fits(array: Array, spec: TensorSpec) -> bool:
        if array.ndim != len(spec.shape) or not array.size or len(array) != len(arrays[0]):
            return False
        has_shape = all(
            array.shape[axis] == spec.shape[axis] or axis in spec.dynamic_axes for axis in range(1, array.ndim)
        )
        # A cast between bytes and floats would ruin the input for both models alike, and so hide any loss.
        return has_shape and array.dtype.kind in ("bf" if spec.dtype.startswith("float") else "biu")

    if len(arrays) != len(specs) or not all(map(fits, arrays, specs)):
        given = ", ".join(f"{array.dtype} {list(array.shape)}" for array in arrays) or "nothing"
        wanted = ", ".join(f"{spec.dtype} [{', '.join(['N', *map(str, spec.shape[1:])])}]" for spec in specs)
        raise DeploykitError(
            f"Your metric called `run` with {given}, but the model reads {wanted}.",
            "Give one array for each input, prepared as in training. The first axis counts the samples.",
        )
