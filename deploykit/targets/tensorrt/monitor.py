"""Reports the progress of a build, and lets Ctrl-C cancel it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple


class _Phase(NamedTuple):
    steps_done: int
    steps: int


def run_interruptibly(trt: ModuleType, config: Any, build: Callable[[], Any], report: Callable[[float], None]) -> Any:
    """Returns what `build` returns, and meanwhile calls `report` with the fraction that is done.

    The build runs in a thread, since a Ctrl-C raised inside one of TensorRT's callbacks would be swallowed there.
    """
    cancelled = threading.Event()
    can_cancel = hasattr(trt, "IProgressMonitor")
    monitor = _new_monitor(trt, report, cancelled) if can_cancel else None  # This keeps it alive until the build ends.
    if monitor:
        config.progress_monitor = monitor
    result: Future[Any] = Future()

    def build_in_thread() -> None:
        try:
            result.set_result(build())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=build_in_thread, daemon=True)
    thread.start()
    try:
        return result.result()
    finally:
        cancelled.set()
        if can_cancel:  # TensorRT 8 cannot be stopped, so its thread is left to end with the process.
            thread.join()


def _new_monitor(trt: ModuleType, report: Callable[[float], None], cancelled: threading.Event) -> Any:
    phases: dict[str, _Phase] = {}  # Each open phase is a step of the one before it.

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined, misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = _Phase(steps_done=0, steps=max(num_steps, 1))

        def step_complete(self, phase_name: str, step: int) -> bool:
            """Returns whether the build should go on."""
            steps_done = step + 1
            steps = phases[phase_name].steps if phase_name in phases else steps_done
            phases[phase_name] = _Phase(steps_done, steps)
            report(_fraction_done(list(phases.values())))
            return not cancelled.is_set()

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

    return Monitor()


def _fraction_done(phases: list[_Phase]) -> float:
    fraction = 0.0
    for phase in reversed(phases):
        fraction = (phase.steps_done + fraction) / phase.steps
    return min(fraction, 1)
