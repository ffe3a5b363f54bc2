"""Names the classes that a checkpoint needs and Python lacks, and looks nearby for their code."""

import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from deploykit.core.errors import DeploykitError, listing
from deploykit.sources.unpickling import Placeholder


def _modules(network: Any) -> Iterator[Any]:
    """Like `modules()`, but it also looks inside placeholders."""
    pending, seen = [network], set()
    while pending:
        if (module := pending.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            pending += vars(module).get("_modules", {}).values()
            yield module


def require_classes(network: Any, checkpoint: Path) -> None:
    missing = {each.stands_for: each.why_missing for each in _modules(network) if isinstance(each, Placeholder)}
    if missing:
        reasons = sorted({why or "it is not a layer of a network" for why in missing.values()})
        raise DeploykitError(
            f"{checkpoint} needs classes that cannot be imported: "
            f"{', '.join(sorted(missing))} ({listing(reasons, 2)}).",
            _remedy(missing, reasons, checkpoint),
        )


def _remedy(classes: Collection[str], reasons: Collection[str], checkpoint: Path) -> str:
    packages = sorted({name.partition(".")[0] for name in classes})
    unimported = {name for reason in reasons for name in re.findall(r"No module named '(\w+)", reason)}
    if lacking := sorted(unimported.difference(packages)):
        return f"Their code imports {listing(lacking)}, which is not installed. Install it with pip."
    places = dict.fromkeys((*checkpoint.resolve().parents[:4], Path.cwd()))
    found = (next((code for place in places for code in _offering(place, name)), None) for name in classes)
    if nearby := dict.fromkeys(filter(None, found)):
        return "Add " + " ".join(f"--code {shlex.quote(code.as_posix())}" for code in nearby)
    if "__main__" in packages:
        return "They were defined in the training script. Add --code SCRIPT.py: only its definitions are run."
    return f"Add --code DIR, where DIR holds the {listing(packages)} code that trained it, or install that package."


def _offering(place: Path, name: str) -> Iterator[Path]:
    """What to give --code, for a class that lies in this folder or in one just below it."""
    module, _, own = name.rpartition(".")
    if module == "__main__":
        defined = re.compile(rf"^class {re.escape(own)}\b".encode(), re.MULTILINE)
        yield from (file for file in sorted(place.glob("*.py")) if file.is_file() and defined.search(file.read_bytes()))
    elif module.replace(".", "_").isidentifier():
        path = module.replace(".", "/")
        for pattern in (f"{path}.py", f"{path}/__init__.py", f"*/{path}.py"):
            depth = pattern.removeprefix("*/").count("/")
            yield from (file.parents[depth] for file in sorted(place.glob(pattern)))
