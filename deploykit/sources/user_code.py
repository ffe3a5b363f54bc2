"""Makes the folders named with `--code` importable, ahead of anything installed."""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from deploykit.core.errors import DeploykitError

# Left to itself, Ultralytics installs packages and reaches for the network as it is imported.
_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


@contextmanager
def importable(folders: Sequence[Path]) -> Iterator[None]:
    """Afterwards the process imports what it did before, so two exports can use two forks of one package."""
    for folder in folders:
        if not folder.is_dir():
            raise DeploykitError(
                f"--code {folder} is not a folder.", "Name the folder that holds the model's Python files."
            )
    os.environ.update(_OFFLINE)
    entries = [entry for folder in folders for entry in folder.iterdir()]
    provided = {entry.stem for entry in entries if entry.suffix == ".py" or (entry / "__init__.py").is_file()}
    # A folder with no __init__.py shadows nothing that is installed, but what it provides must still be forgotten.
    provided |= {entry.name for entry in entries if entry.is_dir() and entry.name not in sys.modules}
    provided -= {"deploykit", "__main__", *sys.stdlib_module_names}
    path, writes_no_bytecode, shadowed = list(sys.path), sys.dont_write_bytecode, _forget(provided)
    sys.path[:0] = [str(folder.resolve()) for folder in folders]
    sys.dont_write_bytecode |= bool(folders)  # The folders are the user's, and we only read them.
    importlib.invalidate_caches()
    try:
        yield
    finally:
        _forget(provided)
        sys.modules.update(shadowed)
        sys.path[:], sys.dont_write_bytecode = path, writes_no_bytecode


def _forget(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
