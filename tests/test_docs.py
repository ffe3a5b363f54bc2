"""The manual's commands and programs run, its options exist, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import pytest
import typer
from conftest import DEMO, DEMO_DATA, ROOT, run
from stand_ins import install

from deploykit.cli import app

PAGES = [ROOT / "README.md", ROOT / "calibration" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OF_OTHER_PROGRAMS = {"--build-arg", "--no-deps", "--profilingVerbosity", "--rm", "--runtime", "--system-site-packages"}


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, bundle, few_images, monkeypatch):
    """On a stand-in for a board. What installs or copies is left to `make acceptance`."""
    shutil.copy(DEMO, ".")
    shutil.copy(DEMO_DATA / "images/val/000.jpg", "photo.jpg")
    for folder in ("calibration", "photos"):
        shutil.copytree(few_images / "images/val", folder)
    video = cv2.VideoWriter("video.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 360))
    video.write(cv2.resize(cv2.imread("photo.jpg"), (640, 360)))
    video.release()
    install(monkeypatch, "10.3.0")
    monkeypatch.syspath_prepend(Path.cwd())
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for language, text in blocks(page):
        if file := re.match(r"# (\w+\.py)\n", text):  # The page shows a file for the reader to save.
            Path(file[1]).write_text(text)
            continue
        if language == "python":
            exec(text, names := {})
            for name, function in names.items():
                if name.startswith("test_"):
                    function()
            continue
        for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in text.splitlines())):
            assert program != "make" or arguments[0] in targets
            if program == "deploykit":
                if "--compute-capability" in arguments:
                    pytest.importorskip("tensorrt_rtx_bindings")
                outcome = run(*arguments, *["--seconds", "0.01"] * (arguments[0] == "bench"))
                assert outcome.exit_code == 0, (arguments, outcome.output)


def test_the_manual_and_the_command_line_have_the_same_options():
    commands = typer.main.get_command(app).commands.values()
    offered = {name for command in commands for option in command.params for name in option.opts if name[:2] == "--"}
    shown = {name for page in PAGES for name in re.findall(r"(?<![\w-])--[a-z][\w-]*", page.read_text("utf-8"))}
    assert shown - OF_OTHER_PROGRAMS - {"--help", "--rgb"} == offered - {"--output"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", Path(target).read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
