"""Sweeps, site files and the stored copy of the model's code."""

import subprocess
import sys
from pathlib import Path

import pytest

from shardline.backends import code
from shardline.backends.site import read_site
from shardline.backends.slurm.section import Slurm
from shardline.backends.submission import Submission
from shardline.backends.sweep import label, points, runs_of
from shardline.config.load import dump_run, load_run
from shardline.errors import UserError
from support.runs import Job, Output, shardline, write_run


def test_each_point_has_its_own_name_folder_and_mirror(tmp_path):
    run_file = write_run(tmp_path, checkpoint={"mirror": "s3://bucket/"})
    runs = runs_of(Submission(run_file, ["train.steps=3"], sweep=["seed=1, 2", "optimizer.lr=1e-4,3e-4"]))
    assert [(run.seed, run.optimizer.lr) for run in runs] == [(1, 1e-4), (1, 3e-4), (2, 1e-4), (2, 3e-4)]
    last, suffix = runs[-1], "optimizer.lr=3e-4-seed=2"
    assert (last.name, last.run_dir) == (f"tiny-{suffix}", f"{tmp_path}/out-{suffix}")
    assert (last.checkpoint.mirror, last.train.steps) == (f"s3://bucket/{suffix}", 3)


def test_commas_in_lists_and_quotes_do_not_split():
    assert points(["a=[1,2],{b: 3, c: 4},'x,y'"], []) == [["a=[1,2]"], ["a={b: 3, c: 4}"], ["a='x,y'"]]


def test_labels_are_short_folder_names_that_differ():
    labels = [label([f"a={value}"]) for value in ("x/y", "x_y", "x y", "z" * 500, "z" * 501)]
    assert len(set(labels)) == 5 and all("/" not in text and len(text) < 110 for text in labels)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (["seed"], "key=a,b"),
        (["seed=1,,2"], "key=a,b"),
        (["run_dir=a,b"], "its own run_dir"),
        (["seed=1", "seed=2"], "given twice"),
        (["train.steps=1,2"], "given twice"),
        (["optimizer.lr=1e-4,0.0001"], "the same run"),
        (["optimizer.lr=1e-4,fast"], "optimizer.lr=fast"),
        ([f"k{n}=1,2,3,4" for n in range(20)], "over the limit of 1,000"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, sweep, message):
    with pytest.raises(UserError, match=message):
        runs_of(Submission(write_run(tmp_path), ["train.steps=3"], sweep=sweep))


def test_memory_is_stored_as_it_was_meant(tmp_path):
    for text, size in {"512m": 512, "64 GiB": 65536, "1.5TB": 1572864, "0.5Gi": 512}.items():
        run = load_run(write_run(tmp_path), [f"resources.memory={text}"])
        (tmp_path / "again.yaml").write_text(dump_run(run))
        assert run.resources.memory == load_run(tmp_path / "again.yaml").resources.memory == size


def test_a_site_file_as_windows_saves_it_and_with_other_sections(tmp_path):
    text = "\ufeffslurm:\r\n  account: 007\r\n  requeue: No\r\n  setup: |\r\n    a\r\n    b\r\ndocker: 1"
    (tmp_path / "site.yaml").write_bytes(text.encode())
    assert read_site(tmp_path / "site.yaml", "slurm", Slurm) == Slurm(
        account="007", requeue=False, setup=["a\nb\n"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partition: a", "site.yaml:1: unknown section partition. Indent it under `slurm:`"),
        ("Slurm: {}", "Did you mean slurm"),
        ("docker: {}", "no `slurm:` section"),
        ("slurm: gpu", "indented"),
        ("version: 2\nslurm: {}", "Upgrade"),
        ("", "A site file"),
    ],
)
def test_a_bad_site_file_is_refused(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_site(tmp_path / "site.yaml", "slurm", Slurm)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_stored_code_has_what_the_factory_imports_and_no_more(tmp_path):
    run_file = write_run(tmp_path, model={"factory": "net.py:build", "code": ["extra"]})
    needed = {
        "net.py": "import json, data\nfrom layers.deep import WIDTH\nprint(WIDTH)",
        "layers/deep.py": "from sizes import WIDTH",
        "sizes.py": "WIDTH = 5",
        "extra/table.json": "{}",
    }
    write_files(tmp_path, needed | {"data/big.bin": "", "extra/.git/x": "", "other.py": ""})
    (tmp_path / "extra" / "loop").symlink_to(tmp_path / "extra")
    run = load_run(run_file)
    stored = code.with_stored_code(run)
    copy = Path(stored.model.code[0]).parent
    assert {str(path.relative_to(copy)) for path in copy.rglob("*.*")} == set(needed)
    assert stored.model.factory == f"{copy}/net.py:build"
    assert code.with_stored_code(run) == code.with_stored_code(stored) == stored
    (tmp_path / "sizes.py").write_text("WIDTH = 6")
    assert code.with_stored_code(run) != stored


def test_a_factory_in_a_package_is_stored_with_it(tmp_path):
    files = {"pack/__init__.py": "", "pack/a/__init__.py": "", "pack/a/net.py": "from ..b import X\nprint(X)"}
    write_files(tmp_path, files | {"pack/b.py": "X = 5"})
    stored = code.with_stored_code(load_run(write_run(tmp_path, model={"factory": "pack/a/net.py:build"})))
    root = Path(stored.model.factory).parents[2]
    assert subprocess.check_output([sys.executable, "-m", "pack.a.net"], cwd=root) == b"5\n"


def test_data_listed_as_code_is_refused(tmp_path):
    run = load_run(write_run(tmp_path, model={"code": ["."]}))
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(code.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        code.with_stored_code(run)


@pytest.mark.slow
def test_stop_waits_for_a_local_run_to_save(tmp_path):
    run_file = write_run(
        tmp_path, model={"args": {"pause": 0.1}}, train={"steps": 9999}, checkpoint={"every": "1h"}
    )
    out = Output(tmp_path / "out")
    with Job(run_file) as job:
        job.until_steps(1)
        stopped = shardline("stop", out.path)
        assert (stopped.returncode, out.saved()) == (0, [out.step()])
        job.ends_with(75)
    again = shardline("stop", out.path)
    assert again.returncode == 0 and "Nothing is running" in again.stdout
