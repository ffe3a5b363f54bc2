"""Loads a checkpoint as data.

A pickle may call a fixed list of data constructors. It may allocate `nn.Module` subclasses, but never call them. Any
other class becomes an inert placeholder, and any other function is refused.
"""

import importlib
import inspect
import pickle
import sys
import types
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, ClassVar

import numpy as np
import torch
from torch import nn

from deploykit.core.errors import DeploykitError
from deploykit.sources.formats import require_checkpoint_size
from deploykit.sources.user_code import SCRIPTS

# A pickle may call these, listed by module. Each only builds data from its arguments.
_CONSTRUCTORS = {
    "builtins": {"bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range", "set", "slice", "tuple"},
    "collections": {"OrderedDict"},
    "_codecs": {"encode"},
    "numpy": {"dtype"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "torch": {"Size", "device"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"},
}
# Paths are loaded as pure ones, since neither concrete class can be made on the other's system.
_PATHS = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
# Pickle protocol 2, which torch.save uses, spells these modules as Python 2 did.
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# A module may hold these functions of PyTorch as attributes. The pickle may name them, but not call them.
_ACTIVATIONS = {
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "mish",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "tanh",
}


class Placeholder:
    """Stands in for an object of a class that is missing, or that is no part of a model. It only keeps its state."""

    stands_for: ClassVar[str]  # This is the qualified name of the real class.
    why_missing: ClassVar[str | None] = None  # This is None if the class exists, but is not a layer.

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError(f"it calls a {self.stands_for} from the checkpoint, and only nn.Module objects are loaded")


def is_layer(cls: object) -> bool:
    """Returns whether this is an `nn.Module` class whose `train` method only switches its mode.

    Some `nn.Module` classes are whole toolkits. Their `train` starts a training, and `eval()` would call it.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        return False
    parameters = list(inspect.signature(cls.train).parameters.values())
    if len(parameters) < 2:
        return False
    mode = parameters[1]  # The first is `self`.
    return isinstance(mode.default, bool) or mode.default is mode.empty


def _refusal(what: str) -> DeploykitError:
    return DeploykitError(
        f"The checkpoint names {what}, which is neither data nor a PyTorch module. Nothing was run.",
        "If you trust the file, load it yourself, save its state_dict, and export that with --arch.",
    )


def _restricted_getattr(owner: object, name: str) -> object:
    """Stands in for `getattr`, but gives only a module's forward methods and PyTorch's activations.

    Pickle stores `self.forward = self.forward_split_cat`, `self.detect = Detect.forward` and `self.act = torch.relu`
    all as calls to `getattr`. What it gives may be held, and `_call` refuses to call it.
    """
    cls = owner if isinstance(owner, type) else type(owner)
    if name.lstrip("_").startswith("forward"):
        if issubclass(cls, Placeholder):
            return cls  # The missing class is reported later, with its remedy.
        function = getattr(cls, name, None)
        if issubclass(cls, nn.Module) and isinstance(function, types.FunctionType):
            return function if owner is cls else types.MethodType(function, owner)
    if owner is torch._C._VariableFunctionsClass and name in _ACTIVATIONS:  # type: ignore[attr-defined]
        return getattr(torch, name)
    raise _refusal(f"the attribute {name!r}")


class _Getattr:
    """The marker that the name `getattr` resolves to. A module that keeps it for later cannot use it as `getattr`."""


class _Unpickler(pickle._Unpickler):
    """An unpickler that checks every name, call, allocation and change of state.

    It extends the pure-Python unpickler, because only that one lets the handlers of opcodes be replaced.
    """

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(file, **options)
        self._may_call: list[object] = []  # Only `find_class` adds to this, and `_call` refuses all else.

    def find_class(self, module: str, name: str) -> Any:
        """Returns what a global name stands for, or refuses it. Naming an object does not allow calling it."""
        module = _PYTHON_2_MODULES.get(module, module)
        if (module, name) == ("builtins", "getattr"):
            return _Getattr
        if module.startswith("pathlib") and name in _PATHS:
            self._may_call.append(_PATHS[name])
            return _PATHS[name]
        try:
            found: Any = self._import(module)
            for part in name.split("."):
                found = getattr(found, part)
        except (ImportError, AttributeError) as error:
            return self._add_placeholder(module, name, str(error))
        if name in _CONSTRUCTORS.get(module, ()):
            self._may_call.append(found)
            return found
        is_activation = module in ("torch.nn.functional", "torch._C._nn") and name in _ACTIVATIONS
        is_torch_data = isinstance(found, torch.dtype) or (module, name) == ("torch._C", "_VariableFunctionsClass")
        # An array's class may be named but not called, since its constructor can turn bytes into pointers.
        if is_activation or is_torch_data or is_layer(found) or found is np.ndarray:
            return found
        if isinstance(found, type):
            return self._add_placeholder(module, name, None)
        raise _refusal(f"the function {module}.{name}")

    @staticmethod
    def _import(module: str) -> types.ModuleType:
        if module == "__main__" and SCRIPTS in sys.modules:
            return sys.modules[SCRIPTS]
        if module in sys.modules:
            return sys.modules[module]
        parts = module.split(".")
        if "__main__" in parts or parts[0] in sys.stdlib_module_names:  # Importing some of these runs a program.
            raise ImportError(f"{module} is not imported for a checkpoint")
        try:
            return importlib.import_module(module)
        except ImportError:
            raise
        except Exception as error:
            raise ImportError(f"importing {module} raised {error!r}") from error

    def _add_placeholder(self, module: str, name: str, why_missing: str | None) -> type:
        """Makes an inert class in place of the one named, and allows the pickle to call it."""
        placeholder = type(name, (Placeholder,), {"stands_for": f"{module}.{name}", "why_missing": why_missing})
        self._may_call.append(placeholder)
        return placeholder

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        """Makes a call that the pickle asks for, if it is allowed. Every opcode that calls comes through here."""
        if function is _Getattr:
            return _restricted_getattr(*arguments)
        # The test is by identity, since `in` would run the `__eq__` of an object that the pickle chose.
        if not any(function is allowed for allowed in self._may_call):
            raise _refusal(f"a call to {getattr(function, '__name__', 'an object')}")
        return function(*arguments)

    def _instantiate(self, cls: Any, arguments: list[Any]) -> None:
        """Handles INST and OBJ, for which the base class calls this method."""
        self.stack.append(self._call(cls, tuple(arguments)))

    def _reduce(self) -> None:
        """Handles REDUCE, which calls a function."""
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _allocate(self) -> None:
        """Handles NEWOBJ. A layer is allocated without running its own `__new__` or `__init__`."""
        arguments = self.stack.pop()
        cls = self.stack.pop()
        instance = object.__new__(cls) if is_layer(cls) else self._call(cls, arguments)
        self.stack.append(instance)

    def _allocate_with_keywords(self) -> None:
        """Handles NEWOBJ_EX as NEWOBJ, and drops its keyword arguments."""
        self.stack.pop()
        self._allocate()

    def _build(self) -> None:
        """Handles BUILD, which sets an object's state. It never changes a class or a function."""
        state = self.stack.pop()
        instance = self.stack[-1]
        # The method is looked up on the class, since the pickle controls the instance's own attributes.
        restore = getattr(type(instance), "__setstate__", None)
        if restore is not None and not isinstance(instance, type):
            restore(instance, state)
        elif isinstance(instance, dict) and isinstance(state, dict) and set(state) <= {"_metadata"}:
            vars(instance).update(state)  # A state dict keeps its layers' versions in this one attribute.
        else:
            raise _refusal(f"a change to a {type(instance).__name__}")

    def _add_items(self, items: list[Any]) -> None:
        """Adds to a list or a set. Python's own handlers would call whatever an object holds as its `append`."""
        container = self.stack[-1]
        if type(container) is list:
            container.extend(items)
        elif type(container) is set:
            container.update(items)
        elif not isinstance(container, Placeholder):
            raise _refusal(f"a change to a {type(container).__name__}")

    def _add_one_item(self) -> None:
        """Handles APPEND."""
        self._add_items([self.stack.pop()])

    def _add_marked_items(self) -> None:
        """Handles APPENDS and ADDITEMS."""
        self._add_items(self.pop_mark())

    dispatch[pickle.APPEND[0]] = _add_one_item
    dispatch[pickle.APPENDS[0]] = _add_marked_items
    dispatch[pickle.ADDITEMS[0]] = _add_marked_items
    dispatch[pickle.REDUCE[0]] = _reduce
    dispatch[pickle.NEWOBJ[0]] = _allocate
    dispatch[pickle.NEWOBJ_EX[0]] = _allocate_with_keywords
    dispatch[pickle.BUILD[0]] = _build


# torch.load takes this in place of the `pickle` module. It needs `load` for the format before PyTorch 1.6.
_PICKLE_MODULE = types.SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def _require_intact(path: Path, file: IO[bytes], members: list[zipfile.ZipInfo]) -> None:
    """Verifies the archive's checksums. PyTorch never reads them, and would load damaged weights without a word."""
    if not any(member.CRC for member in members):  # The format before 1.6 has none, and torch.save can be told so.
        return
    if damaged := zipfile.ZipFile(file).testzip():
        raise DeploykitError(
            f"{path} is damaged: its record {damaged} fails its CRC.", "Copy or download the checkpoint again."
        )


def load_as_data(path: Path) -> Any:
    """Returns the checkpoint's content, with its tensors on the CPU. It refuses one that is too large or damaged."""
    try:
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"
            members = zipfile.ZipFile(file).infolist() if is_archive else []
            require_checkpoint_size(path, sum(member.file_size for member in members))
            _require_intact(path, file, members)
            # torch.load would hand a TorchScript archive to the JIT, past the unpickler.
            if any(member.filename.endswith("/constants.pkl") for member in members):
                raise DeploykitError(
                    f"{path} is a TorchScript program, not a checkpoint.", "Give the checkpoint that it was made from."
                )
            file.seek(0)
            return torch.load(file, map_location="cpu", pickle_module=_PICKLE_MODULE, weights_only=False)
    except DeploykitError:
        raise
    except Exception as error:  # A damaged file can fail anywhere in the reader.
        raise DeploykitError(
            f"{path} is cut short or damaged: {error!r}.", "Copy or download the checkpoint again."
        ) from error
