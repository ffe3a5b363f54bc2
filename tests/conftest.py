import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from deploykit.cli import app

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
ROOT = Path(__file__).resolve().parent.parent
ASSETS = Path(os.environ.get("DEPLOYKIT_ASSETS", ROOT.parent / "shared")).resolve()
DEMO, DEMO_DATA = ROOT / "examples" / "best.pt", ROOT / "calibration" / "demo"

# A board runs `pytest -m gpu`, and has none of the packages that the other tests import.
if not importlib.util.find_spec("hypothesis"):
    collect_ignore = [path.name for path in Path(__file__).parent.iterdir() if path.name != "gpu"]


def pytest_collection_modifyitems(items):
    """The slowest tests go first, so that neither process is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_shared_models.py")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Bundles go to the current folder, and PyTorch draws its weights from a global generator."""
    monkeypatch.chdir(tmp_path)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test may reuse the pruning of an earlier test run, or push a user's out of the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def assets():
    if not (ASSETS / "models").is_dir():
        pytest.skip(f"no shared models in {ASSETS}; set DEPLOYKIT_ASSETS")
    return ASSETS


@pytest.fixture(scope="session")
def tools():
    """The folder with an RTSP server and the C++ libraries."""
    if not (ROOT / "build" / "tools").is_dir():
        pytest.skip("run `make build/tools` first, which needs micromamba")
    return ROOT / "build" / "tools"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def demo_export(tmp_path_factory):
    """The README's command, run once: its outcome and its bundle, which no test may change."""
    folder = tmp_path_factory.mktemp("demo") / "best_deploy"
    return run("export", DEMO, "--fp16-pconv", "-o", folder), folder


@pytest.fixture
def bundle(demo_export):
    return Path(shutil.copytree(demo_export[1], "best_deploy"))


@pytest.fixture(scope="session")
def few_images(tmp_path_factory):
    """An eighth of the demo's dataset, for tests of anything but accuracy."""
    root = tmp_path_factory.mktemp("data") / "few"
    shutil.copytree(DEMO_DATA, root, ignore=lambda _, names: [n for n in names if n[:3].isdigit() and int(n[:3]) >= 16])
    return root


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The network that has learned every task on the generated shapes. No test may change it."""
    import torch
    from filelock import FileLock
    from shape_models import trained

    # The processes of one parallel run have their folders side by side, so only the first has to train it.
    own_folder = tmp_path_factory.getbasetemp()
    file = (own_folder.parent if "PYTEST_XDIST_WORKER" in os.environ else own_folder) / "backbone.pt"
    with FileLock(f"{file}.lock"):
        if not file.exists():
            torch.save(trained(), file)
    return torch.load(file, weights_only=False)
