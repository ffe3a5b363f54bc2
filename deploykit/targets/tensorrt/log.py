"""Collects what TensorRT logs. A call that fails returns None, and gives the reason only to its logger."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from deploykit.core.errors import DeploykitError
from deploykit.targets.tensorrt.library import product_version

_MOST_ERRORS_SHOWN = 3
# A builder that is short of memory only warns, and skips the tactic. If none is left, its error names no cause.
_SHORT_OF_MEMORY = re.compile("memory is insufficient|insufficient memory|out of memory", re.IGNORECASE)


class Log:
    """What TensorRT has logged during some calls."""

    def __init__(self, trt: ModuleType, write: Callable[[str], object]) -> None:
        self._trt = trt
        self._write = write
        self.logger = _logger_of(trt)
        self.errors: list[str] = []
        self.memory_warning = ""  # The first warning that the GPU's memory is short.

    def add(self, severity: Any, message: str) -> None:
        self._write(f"[{severity.name}] {message}\n")
        levels = self._trt.ILogger.Severity
        if int(severity) <= int(levels.ERROR):
            self.errors.append(message)
        elif severity == levels.WARNING and _SHORT_OF_MEMORY.search(message):
            self.memory_warning = self.memory_warning or message

    def failure(self, what: str, remedy: str) -> DeploykitError:
        """Returns an exception with the errors so far. `what` follows the product's name in it."""
        reasons = " ".join(self.errors[:_MOST_ERRORS_SHOWN]) or "it gave no reason."
        if self.memory_warning:
            reasons += f" Before that, it warned: {self.memory_warning}"
        return DeploykitError(f"{product_version(self._trt)} {what}: {reasons}", remedy)

    def start(self, factory: Any) -> Any:
        """Returns a new `trt.Builder` or `trt.Runtime`, whichever `factory` is."""
        try:
            return factory(self.logger)
        except (TypeError, RuntimeError) as error:  # The bindings report a null pointer as a TypeError.
            remedy = "Check the GPU and its driver. In a container, add --runtime nvidia."
            raise self.failure("cannot start", remedy) from error


_listeners: list[Log] = []


@contextmanager
def listening(trt: ModuleType, write: Callable[[str], object] = lambda _: None) -> Iterator[Log]:
    """Gives a log of what TensorRT says within the block, and hands each line of it to `write`."""
    log = Log(trt, write)
    _listeners.append(log)
    try:
        yield log
    finally:
        _listeners.remove(log)


@cache
def _logger_of(trt: ModuleType) -> Any:
    """Returns the one logger of this process. With several, a plugin can crash TensorRT: NVIDIA/TensorRT#4134."""

    class Logger(trt.ILogger):  # type: ignore[name-defined, misc]
        def log(self, severity: Any, message: str) -> None:
            for listener in list(_listeners):
                listener.add(severity, message)

    logger = Logger()
    # RoiAlign, and on TensorRT 8 InstanceNormalization, are plugins. An engine that has one loads only after this.
    trt.init_libnvinfer_plugins(logger, "")
    return logger
