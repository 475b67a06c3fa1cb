"""What someone meets first: the docs, the help, and an install from a wheel."""

import os
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from shardline.cli.app import COMMANDS
from shardline.cli.init import Starter, init
from shardline.config.load import load_run
from shardline.config.schema import Run
from shardline.config.validation import keys
from shardline.errors import UserError
from support.runs import Output, shardline

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]


def test_the_reference_is_current_and_explains_every_key():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text(), "run: python docs/make_reference.py"
    assert not re.search(r"\|  \|$", page, re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_keys_in_the_docs_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists(), target
    known = {".".join(key) for key in keys(Run)}
    sections = "model|data|optimizer|schedule|train|log|eval|guard|checkpoint|resources"
    named = re.findall(rf"`((?:{sections})\.[a-z_]+)[`:=]", text)
    assert [
        key
        for key in named
        if key not in known and not re.search(r"\.(py|bin|log|safetensors|jsonl|json|txt|pt)$", key)
    ] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("starter", Starter)
def test_each_starter_is_a_valid_run_file_and_overwrites_nothing(tmp_path, starter):
    init(tmp_path / "run.yaml", starter)
    assert load_run(tmp_path / "run.yaml").name == starter
    with pytest.raises(UserError, match="File exists"):
        init(tmp_path / "run.yaml", starter)


def test_help_lists_every_command_and_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardline", "--help"], capture_output=True, text=True
    )
    assert all(re.search(rf"^  {name} ", shown.stdout, re.M) for name in COMMANDS)
    assert not re.search(r"\| +(torch|numpy|pydantic|transformers)$", shown.stderr, re.M)


def test_the_shell_completes_commands():
    typed = {"_SHARDLINE_COMPLETE": "complete_bash", "COMP_WORDS": "shardline pre", "COMP_CWORD": "1"}
    assert shardline(env=os.environ | typed).stdout.split() == ["prepare", "preview"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_install_outside_the_checkout_trains_the_demo(tmp_path, source):
    def run(*command):
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (package,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/shardline"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    # The dependencies are borrowed. Their folder comes last, and its own .pth files are not read.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import shardline_training; print(shardline_training.__file__)")
    assert (packages / "shardline/backends/kubernetes/chart/Chart.yaml").exists()
    (tmp_path / "training").mkdir()
    run(command, "init")
    assert "Finished at step 30" in run(command, "train", "run.yaml", "train.steps=30", "log.every=1")
    first, *_, last = Output(tmp_path / "runs/demo").metrics()
    assert last["val_loss"] < first["loss"] - 1.5
