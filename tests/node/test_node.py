import os

import pytest

from shardline.errors import UserError
from shardline.node.compile_cache import CompileCache
from shardline.node.environment import rank_environment
from shardline.node.job import Job
from shardline.node.verdict import root_cause
from shardline.run.attempts import Ending
from support.folders import new_attempt, some_run


def test_a_compile_cache_carries_over_without_its_locks_and_may_be_broken(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    attempt = new_attempt(tmp_path / "run")
    cache = CompileCache(attempt.folder, 0)
    cache.unpack()
    for name in (
        "inductor/ab/kernel.so",
        "inductor/locks/ab.lock",
        "extensions/op/lock",
        "triton/tmp.pid_1/x",
    ):
        (cache.path / name).parent.mkdir(parents=True)
        (cache.path / name).write_text(name)
    cache.store(attempt)
    cache.unpack()
    assert [file.read_text() for file in cache.path.rglob("*") if file.is_file()] == ["inductor/ab/kernel.so"]
    cache.archive.write_bytes(b"not an archive")
    cache.unpack()
    assert not list(cache.path.iterdir())


def test_rocm_gets_one_mask_and_the_users_threads_win(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/kfd")
    for name, value in {
        "ROCR_VISIBLE_DEVICES": "2,3",
        "CUDA_VISIBLE_DEVICES": "2,3",
        "OMP_NUM_THREADS": "7",
    }.items():
        monkeypatch.setenv(name, value)
    environment = rank_environment(some_run(), 2, "127.0.0.1", tmp_path)
    assert environment["ROCR_VISIBLE_DEVICES"] == "2,3" and "CUDA_VISIBLE_DEVICES" not in environment
    assert environment["OMP_NUM_THREADS"] == "7"


def test_several_nodes_on_a_laptop_are_refused():
    with pytest.raises(UserError, match=r"resources.nodes=1"):
        Job.from_environment(some_run(resources={"nodes": 2}))


def test_the_cause_is_the_first_ending_that_is_not_a_lost_connection():
    endings = [
        Ending("crashed", "reset", collateral=True, time=1),
        Ending("crashed", "late", time=3),
        Ending("crashed", "first", time=2),
    ]
    assert root_cause(endings).detail == "first"
