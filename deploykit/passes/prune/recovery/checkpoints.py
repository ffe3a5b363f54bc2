"""Keeps the work of `--speedup` in the user's cache, so that a later or an interrupted run can go on from it."""

import hashlib
import io
import logging
import pickle
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from deploykit.core.atomic import replace_file
from deploykit.core.cache import cache_folder
from deploykit.core.errors import DeploykitError

logger = logging.getLogger(__name__)
_MOST_JOBS = 8  # Set by judgement. Each takes up to about eight times the size of its pruned model.


class Checkpoints:
    """The saved states of one job. Losing them costs only time, so a failure to read or write one is only logged."""

    def __init__(self, job: Iterable[bytes]) -> None:
        """`job` is everything that the result depends on, except the effort."""
        digest = hashlib.sha256()
        recipe = sorted(Path(__file__).parent.parent.rglob("*.py"))
        for part in (*job, *(file.read_bytes() for file in recipe)):
            digest.update(hashlib.sha256(part).digest())
        self._folder = cache_folder() / "pruning" / digest.hexdigest()[:32]

    def load(self, name: str) -> dict[str, Any] | None:
        try:
            state: dict[str, Any] = torch.load(self._folder / f"{name}.pt", map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            logger.debug("There is no checkpoint '%s' to go on from: %s", name, error)
            return None
        return state

    def save(self, name: str, state: dict[str, Any]) -> None:
        content = io.BytesIO()
        torch.save(state, content)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the user's weights.
            replace_file(self._folder / f"{name}.pt", content.getvalue())
        except (OSError, DeploykitError) as error:
            logger.info("The checkpoint '%s' was not saved: %s", name, error)
        self._drop_old_jobs()

    def _drop_old_jobs(self) -> None:
        with suppress(OSError):  # Another export may be dropping them too.
            newest_first = sorted(self._folder.parent.iterdir(), key=lambda folder: -folder.stat().st_mtime)
            for folder in newest_first[_MOST_JOBS:]:
                shutil.rmtree(folder)
