"""Finds data-dependent control flow: the lines at which a forward reads its input's values into Python.

A trace keeps whatever was read there as a constant, so it may be wrong for every other input.
"""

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

# These turn a tensor's values into a Python object.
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
# These tell Python how many rows a tensor has, which is a read of values if the values chose that number.
_COUNTS_ROWS = frozenset({"__iter__", "__len__", "unbind"})
# These give a tensor's sizes, and none of its values.
_GIVES_SIZES = frozenset({"__len__", "_shape_as_tensor", "nelement", "numel", "shape", "size", "stride"})
# The shape of these functions' results depends on their arguments' values.
_SIZED_BY_VALUES = frozenset({"argwhere", "masked_select", "nms", "nonzero", "unique", "unique_consecutive"})
# These take only a shape, a type or a device from any argument but the first.
_READS_ONLY_FIRST = frozenset({"expand_as", "reshape_as", "to", "type_as", "view_as"})
# These make a new tensor that is only shaped or typed like their argument.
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
    """A place in the user's code. The bytecode offset `instruction` tells apart two tests on one line."""

    code: CodeType
    instruction: int
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_name} at {Path(self.code.co_filename).name}:{self.number}"


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # A property arrives as the getter of its descriptor.
        name = getattr(function.__self__, "__name__", "")
    return str(name)


def _writes_in_place(name: str) -> bool:
    """Returns whether the function changes its first argument, as `x[0] = y` and `x.add_(y)` do."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _calling_line() -> Line:
    """Returns the innermost line that is running outside PyTorch and this package."""
    skipped = (Path(torch.__file__).parent, Path(__file__).parent)
    for frame, number in traceback.walk_stack(None):
        if not any(Path(frame.f_code.co_filename).is_relative_to(folder) for folder in skipped):
            return Line(frame.f_code, frame.f_lasti, number)
    raise AssertionError("the stack has no frame outside PyTorch and this package")


class ValueReads(TorchFunctionMode):
    """Follows the input's values from tensor to tensor, and records each line that takes one of them out."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Line, None] = {}  # This serves as an ordered set.
        # Its keys are the tensors that depend on the input's values. Each maps to whether its shape does too.
        self._dependent = WeakTensorKeyDictionary()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Records the reads while the model runs within this context."""

        def mark(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            self._mark(arguments, sized_by_values=False)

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
        result = function(*arguments, **(keywords or {}))
        name = _name_of(function)
        if name in _READS_NOTHING or name in _TESTS_FINITENESS:
            return result
        read = arguments[:1] if name in _READS_ONLY_FIRST else (arguments, keywords)
        sources = [tensor for tensor in tensors_in(read) if self._depends(tensor)]
        if not sources:
            return result
        sized_by_values = any(tensor in self._dependent and self._dependent[tensor] for tensor in sources)
        if name in _READS_VALUES or (name in _COUNTS_ROWS and sized_by_values):
            self.lines[_calling_line()] = None
        elif _writes_in_place(name):
            self._mark_written(arguments[:1])
        elif name not in _GIVES_SIZES or sized_by_values:
            self._mark(result, sized_by_values=sized_by_values or self._selects_by_values(name, arguments))
        return result

    def _mark_written(self, targets: object) -> None:
        """Marks the tensors that were written to. A write to a view also reaches the tensor behind it."""
        for target in tensors_in(targets):
            for tensor in (target, target._base):
                if tensor is not None and tensor not in self._dependent:
                    self._mark(tensor, sized_by_values=False)

    def _selects_by_values(self, name: str, arguments: Sequence[Any]) -> bool:
        """Returns whether the input's values choose how many elements this call returns."""
        if name == "__getitem__":
            return any(index.dtype == torch.bool and self._depends(index) for index in tensors_in(arguments[1]))
        if name == "where":
            return len(arguments) == 1  # With only a condition, it is `nonzero`.
        return name in _SIZED_BY_VALUES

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
    """Returns whether the test's other outcome is an `assert` or a `raise`. The trace then loses no branch there."""
    try:
        with torch.no_grad(), _OtherOutcome(line):
            model(*(each.clone() for each in examples))
    except Exception as error:  # The user's code may raise anything.
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        opcode = frame.f_code.co_code[frame.f_lasti]
        is_deliberate = dis.opname[opcode] == "RAISE_VARARGS"
        is_beside_the_test = frame.f_code is line.code or frame.f_code.co_name == "_assert"  # That is `torch._assert`.
        return is_deliberate and is_beside_the_test
    return False
