"""Damaged checkpoints, a disk that takes no more, and the mirror."""

import resource
import shutil

import pytest

from support.runs import Job, Output, shardline, train, write_run
from support.s3 import S3Server

pytestmark = pytest.mark.slow


def flip(path, where=0.6):
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 4
    path.write_bytes(content)


def test_damage_is_named_and_set_aside_and_an_older_checkpoint_is_used(two_ranks, out, undisturbed):
    shutil.copytree(undisturbed.path, out.path)
    shutil.rmtree(out.path / "final")
    *_, oldest, middle, newest = out.saved()
    flip(out.checkpoint(newest) / "rank-00001-000.safetensors")
    (out.checkpoint(middle) / "manifest.json").write_text("{")
    checked = shardline("verify", out.path)
    assert checked.returncode == 78 and checked.stdout.count("DAMAGED") == 2

    text = train(two_ranks)
    assert "rank-00001-000.safetensors does not match its checksum" in text
    assert f"Resumed from step {oldest} " in text
    assert len(list(out.path.glob("damaged/*/rank-00000-000.safetensors"))) == 2
    out.assert_identical_to(undisturbed)

    for step in out.saved():
        (out.checkpoint(step) / "rank-00000-000.safetensors").unlink()
    for _ in range(2):
        assert "no usable checkpoint" in train(two_ranks, "train.steps=200", code=78)
    assert out.curve() == undisturbed.curve()


def test_training_outlasts_a_disk_that_takes_no_checkpoint_and_a_stop_says_so(tmp_path, out):
    run = write_run(tmp_path, model={"args": {"pause": 0.03, "width": 128}}, train={"steps": 100_000})

    def room(size):
        for rank in job.ranks():
            rank.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with Job(run, "checkpoint.keep=1") as job:
        job.until(out.saved)
        room(500_000)
        job.until(lambda: job.text.count("Could not save") >= 2)
        (standing,) = out.saved()
        assert out.step() > standing and shardline("verify", out.path).returncode == 0
        room(resource.RLIM_INFINITY)
        job.until(lambda: standing not in out.saved(), "a save once there is room")
        room(500_000)
        job.until(lambda: out.events()[-1]["event"] == "save_failed")
        job.process.terminate()
        assert "could not be saved" in job.ends_with(1)
    assert shardline("verify", out.path).returncode == 0


def test_a_run_outlives_its_folder_and_an_outage_of_its_s3_mirror(tmp_path, out):
    with S3Server(tmp_path / "s3") as s3:
        checkpoint = {"mirror": "s3://runs/tiny", "keep": 2, "every": 20}
        run = write_run(tmp_path, model={"args": {"pause": 0.1}}, train={"steps": 400}, checkpoint=checkpoint)
        with Job(run, env=s3.environment) as job:
            job.until(lambda: out.events("mirror"))
            s3.disconnect()
            job.until(lambda: "Could not copy to the mirror" in job.text)
            job.until_steps(2)
            s3.connect()
            job.process.terminate()
            job.ends_with(75)
        stopped_at = out.step()
        shutil.rmtree(out.path)

        s3.disconnect()
        assert "cannot be reached" in train(run, env=s3.environment, code=1)
        s3.connect()
        assert "another run" in train(run, "name=other", "run_dir=other", env=s3.environment, code=78)
        assert f"Resumed from step {stopped_at} " in train(run, env=s3.environment)
        checked = shardline("verify", out.path, env=s3.environment)
        assert checked.returncode == 0 and checked.stdout.count("in s3://runs/tiny: whole") == 2
        assert (
            s3.store.cat("runs/tiny/final/model.safetensors")
            == (out.path / "final/model.safetensors").read_bytes()
        )
    train(run, "checkpoint.mirror=", "run_dir=undisturbed")
    out.assert_identical_to(Output(tmp_path / "undisturbed"))
