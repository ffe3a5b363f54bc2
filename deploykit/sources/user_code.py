"""Makes the folders and scripts named with `--code` importable, ahead of anything installed."""

import ast
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from deploykit.core.errors import DeploykitError

# Left to itself, Ultralytics installs packages and reaches for the network as it is imported.
_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
SCRIPTS = "deploykit_scripts"  # The module that stands for `__main__`.


@contextmanager
def importable(code: Sequence[Path]) -> Iterator[None]:
    """Afterwards the process imports what it did before, so two exports can use two forks of one package."""
    scripts = [path for path in code if path.suffix == ".py" and path.is_file()]
    folders = [path.parent if path in scripts else path for path in code]
    for folder in folders:
        if not folder.is_dir():
            raise DeploykitError(
                f"--code {folder} is neither a folder nor a script.",
                "Name the folder that holds the model's Python files.",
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
        for script in scripts:
            _define(script, sys.modules.setdefault(SCRIPTS, ModuleType(SCRIPTS)))
        yield
    finally:
        _forget(provided | {SCRIPTS})
        sys.modules.update(shadowed)
        sys.path[:], sys.dont_write_bytecode = path, writes_no_bytecode


def _define(script: Path, module: ModuleType) -> None:
    """Runs a script's imports, definitions and plain constants, and none of what would start its training."""

    def defines(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
        return isinstance(statement, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef)

    try:
        statements = ast.parse(script.read_bytes(), script).body
    except SyntaxError as error:
        raise DeploykitError(f"--code {script} is not valid Python: {error}.", "Name the training script.") from error
    for statement in statements:
        # One that needs something left out is left out too. If the model needs it, its forward says so.
        with suppress(Exception):
            if defines(statement):
                exec(compile(ast.Module([statement], []), script, "exec"), vars(module))
                continue
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            # The script changes these names, so an earlier value is not the one that the model was trained with.
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    vars(module).pop(node.id, None)


def _forget(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
