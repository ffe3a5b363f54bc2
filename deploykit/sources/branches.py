"""Finds where a forward reads its input's values into Python. A trace keeps whatever it read there for ever."""

import dis
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from deploykit.sources.running import tensors_in

# Functions are known by name here, since each has several spellings: a method, a function and a property.
_READS_VALUES = frozenset(
    [
        "__array__",
        "__bool__",
        "__contains__",
        "__float__",
        "__index__",
        "__int__",
        "allclose",
        "equal",
        "is_nonzero",
        "item",
        "numpy",
        "tolist",
    ]
)
_COUNTS_ROWS = frozenset({"__iter__", "__len__", "unbind"})
_GIVES_SIZES = frozenset({"__len__", "_shape_as_tensor", "nelement", "numel", "shape", "size", "stride"})
_SIZED_BY_VALUES = frozenset({"argwhere", "masked_select", "nms", "nonzero", "unique", "unique_consecutive"})
_READS_ONLY_FIRST = frozenset({"expand_as", "reshape_as", "to", "type_as", "view_as"})
_READS_NOTHING = frozenset(
    [
        "empty_like",
        "full_like",
        "new_empty",
        "new_full",
        "new_ones",
        "new_tensor",
        "new_zeros",
        "ones_like",
        "zeros_like",
    ]
)
# A test for NaN or infinity has one outcome on every input that the gate accepts.
_TESTS_FINITENESS = frozenset({"isfinite", "isinf", "isnan"})


class Line(NamedTuple):
    code: CodeType
    instruction: int
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_name} at {Path(self.code.co_filename).name}:{self.number}"


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", "") if name == "__get__" else name)


def _calling_line() -> Line:
    """Returns the innermost line that is running outside PyTorch and this package."""
    ours = (Path(torch.__file__).parent, Path(__file__).parent)
    for frame, number in traceback.walk_stack(None):
        if not any(Path(frame.f_code.co_filename).is_relative_to(folder) for folder in ours):
            return Line(frame.f_code, frame.f_lasti, number)
    raise AssertionError("the caller of an export lies outside both")


class ValueReads(TorchFunctionMode):
    """Follows the input's values from tensor to tensor, and records each line that takes one of them out."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Line, None] = {}
        # The tensors that depend on the input's values, each with whether its shape does too.
        self._dependent = WeakTensorKeyDictionary()

    @contextmanager
    def watching(self, model: nn.Module, inputs: int) -> Iterator[None]:
        """Only the first `inputs` arguments are fed. The exporter makes tensors of the others' defaults too."""

        def mark(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            self._mark(arguments[:inputs], sized_by_values=False)

        with model.register_forward_pre_hook(mark, prepend=True), self:
            yield

    def _mark(self, results: object, *, sized_by_values: bool) -> None:
        for tensor in tensors_in(results):
            self._dependent[tensor] = sized_by_values and tensor.ndim > 0

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = function(*arguments, **(keywords or {})), _name_of(function)
        read = arguments[:1] if name in _READS_ONLY_FIRST else (arguments, keywords)
        sources = [tensor for tensor in tensors_in(read) if self._depends(tensor)]
        if not sources or name in _READS_NOTHING | _TESTS_FINITENESS:
            return result
        sized_by_values = any(tensor in self._dependent and self._dependent[tensor] for tensor in sources)
        if name in _READS_VALUES or (name in _COUNTS_ROWS and sized_by_values):
            self.lines[_calling_line()] = None
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            # A write to a view reaches the tensor behind it.
            written = [each for target in tensors_in(arguments[:1]) for each in (target, target._base)]
            self._mark([each for each in tensors_in(written) if each not in self._dependent], sized_by_values=False)
        elif name not in _GIVES_SIZES or sized_by_values:
            masked = name == "__getitem__" and any(
                key.dtype == torch.bool and self._depends(key) for key in tensors_in(arguments[1])
            )
            selects = name in _SIZED_BY_VALUES or masked or (name == "where" and len(arguments) == 1)
            self._mark(result, sized_by_values=sized_by_values or selects)
        return result

    def _depends(self, tensor: Tensor) -> bool:
        return tensor in self._dependent or (tensor._base is not None and tensor._base in self._dependent)


class _OtherOutcome(TorchFunctionMode):
    """Makes one test of a tensor come out the other way."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        is_the_test = isinstance(result, bool) and _name_of(function) in _READS_VALUES and _calling_line() == self._line
        return not result if is_the_test else result


def only_validates(line: Line, model: nn.Module, examples: Sequence[Tensor]) -> bool:
    """Whether the other outcome of this test is an `assert` or a `raise`, which leaves no branch to lose."""
    try:
        with torch.no_grad(), _OtherOutcome(line):
            model(*(each.clone() for each in examples))
    except Exception as error:  # The user's code may raise anything.
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        raised = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
        return raised and (frame.f_code is line.code or frame.f_code.co_name == "_assert")
    return False
